"""Measured decode speed beside the speed at which the memory could deliver a step's bytes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sparkserve.base.findings import Finding, warning
from sparkserve.plan.launch import flag_value
from sparkserve.probe.examiner import Skipped
from sparkserve.probe.markdown import number, table
from sparkserve.probe.results import Benchmark
from sparkserve.protocol.record import Record

GB10_READ_GB_S = 227.0
"""Measured by Entrpi/ds4-on-spark with its bench/bw_bench.cu. The nominal rate is 273."""
# Our choice, well under the 84% and more that other engines' published speeds come to.
_LOWEST_USUAL_SHARE = 0.6
_DEFAULT_SAVINGS = {"SPARKSERVE_DENSE_BITS": "8", "SPARKSERVE_LEAN_STEP": "1"}


@dataclass(frozen=True)
class Step:
    case: str
    decode_tok_s: float
    tokens_a_step: float
    limit_tok_s: float
    share: float
    step_gb: float | None = None
    """For the length to which this case's drafts were cut."""


@dataclass(frozen=True)
class Budget:
    step_gb: float
    drafted: int
    read_gb_s: float
    read_measured_here: bool
    steps: list[Step]

    def findings(self) -> Iterator[Finding]:
        if (best := max(step.share for step in self.steps)) < _LOWEST_USUAL_SHARE:
            message = f"decoding reaches at most {best:.0%} of the speed that the memory allows"
            fix = "See the doctor's findings on the GPU's clock, then send us this report."
            yield warning("below-budget", message, fix)

    def markdown(self) -> str:
        rows = [
            (
                step.case,
                f"{step.tokens_a_step:.2f}",
                f"{step.step_gb or self.step_gb:.1f}",
                *(number("decode_tok_s", speed) for speed in (step.decode_tok_s, step.limit_tok_s)),
                f"{step.share:.0%}",
            )
            for step in self.steps
        ]
        source = "on this machine" if self.read_measured_here else "on another GB10 (Entrpi/ds4-on-spark)"
        method = (
            f"By the recipe, a step with {self.drafted} drafted tokens reads {self.step_gb:g} GB, without "
            f"the KV cache. The limit is a step's GB at {self.read_gb_s:.0f} GB/s, as measured {source}."
        )
        head = ("case", "tokens a step", "GB a step", "decode tok/s", "limit tok/s", "share")
        return f"{table(head, rows)}\n\n{method}"


def _drafted(record: Record) -> int | None:
    """Tokens drafted in each step. None where the command leaves that to vLLM."""
    if (text := flag_value(record.argv, "--speculative-config")) is None:
        return 0
    try:
        count = json.loads(text).get("num_speculative_tokens")
    except ValueError:
        return None
    return count if isinstance(count, int) else None


def _step_gb(stated: Mapping[int, float], drafted: int, tokens: float, acceptance: float | None) -> float:
    """Drafts may have been cut. Their mean length then lies between the figures for one token and for all."""
    if drafted < 2 or 1 not in stated or not acceptance:
        return stated[drafted]
    verified = (tokens - 1) / acceptance
    return stated[1] + (stated[drafted] - stated[1]) * (verified - 1) / (drafted - 1)


def against_budget(benchmark: Benchmark, record: Record, read_gb_s: float | None) -> Budget:
    """Compare the cases of one stream with the recipe's byte budget. Raises `Skipped` where none applies."""
    model, drafted = record.recipe.model, _drafted(record)
    if not model.byte_budget:
        raise Skipped("the recipe states none")
    if record.argv[2:3] != (model.repo,) or len(record.nodes) > 1:
        raise Skipped("the recipe's is for its own weights on one Spark")
    if any(record.env.get(name, default) != default for name, default in _DEFAULT_SAVINGS.items()):
        raise Skipped("the recipe's is for its own DENSE_BITS and LEAN_STEP")
    stated = {each.drafted: each.gb for each in model.byte_budget}
    if drafted is None or drafted not in stated:
        raise Skipped("the recipe states none for this number of drafted tokens")
    rate, steps = read_gb_s or GB10_READ_GB_S, []
    for result in benchmark.results:
        tokens = result.spec_acceptance_length if drafted else 1.0
        if result.concurrency == 1 and result.decode_tok_s and tokens:
            step_gb = _step_gb(stated, drafted, tokens, result.spec_acceptance_rate)
            speed, limit = result.decode_tok_s, tokens * rate / step_gb
            steps.append(Step(str(result.case), speed, tokens, limit, speed / limit, step_gb))
    if not steps:
        raise Skipped("no case gave one stream's speed and its tokens a step")
    return Budget(stated[drafted], drafted, rate, read_gb_s is not None, steps)
