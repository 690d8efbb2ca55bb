"""Measured decode speed beside the speed at which the memory could deliver a step's bytes."""

import json
from collections.abc import Iterator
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


@dataclass(frozen=True)
class Step:
    case: str
    decode_tok_s: float
    tokens_a_step: float
    limit_tok_s: float
    share: float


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
                *(number("decode_tok_s", speed) for speed in (step.decode_tok_s, step.limit_tok_s)),
                f"{step.share:.0%}",
            )
            for step in self.steps
        ]
        source = "on this machine" if self.read_measured_here else "on another GB10 (Entrpi/ds4-on-spark)"
        method = (
            f"By the recipe, a step with {self.drafted} drafted tokens reads {self.step_gb:g} GB, without "
            f"the KV cache. The limit is that at {self.read_gb_s:.0f} GB/s, as measured {source}."
        )
        return f"{table(('case', 'tokens a step', 'decode tok/s', 'limit tok/s', 'share'), rows)}\n\n{method}"


def _drafted(record: Record) -> int | None:
    """Tokens drafted in each step. None where the command leaves that to vLLM."""
    if (text := flag_value(record.argv, "--speculative-config")) is None:
        return 0
    try:
        count = json.loads(text).get("num_speculative_tokens")
    except ValueError:
        return None
    return count if isinstance(count, int) else None


def against_budget(benchmark: Benchmark, record: Record, read_gb_s: float | None) -> Budget:
    """Compare the cases of one stream with the recipe's byte budget. Raises `Skipped` where none applies."""
    model, drafted = record.recipe.model, _drafted(record)
    if not model.byte_budget:
        raise Skipped("the recipe states none")
    if record.argv[2:3] != (model.repo,) or len(record.nodes) > 1:
        raise Skipped("the recipe's is for its own weights on one Spark")
    step_gb = next((each.gb for each in model.byte_budget if each.drafted == drafted), None)
    if step_gb is None or drafted is None:
        raise Skipped("the recipe states none for this number of drafted tokens")
    rate, steps = read_gb_s or GB10_READ_GB_S, []
    for result in benchmark.results:
        tokens = result.spec_acceptance_length if drafted else 1.0
        if result.concurrency == 1 and result.decode_tok_s and tokens:
            limit = tokens * rate / step_gb
            steps.append(
                Step(str(result.case), result.decode_tok_s, tokens, limit, result.decode_tok_s / limit)
            )
    if not steps:
        raise Skipped("no case gave one stream's speed and its tokens a step")
    return Budget(step_gb, drafted, rate, read_gb_s is not None, steps)
