"""Two benchmarks side by side: what differs in the stack, and which changes exceed the noise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean, variance
from typing import Any, Literal

from sparkserve.probe.results import Benchmark, Result
from sparkserve.probe.stack import flatten

Verdict = Literal["better", "worse", "within noise", "too few runs", "not comparable"]

_HIGHER_IS_BETTER = {
    "ttft_s": False,
    "warm_ttft_s": False,
    "prefill_tok_s": True,
    "decode_tok_s": True,
    "aggregate_decode_tok_s": True,
    "spec_acceptance_rate": True,
}
# Two-sided 99% points of Student's t, by degrees of freedom. A comparison holds dozens of figures, so at 95%
# most comparisons of a server with itself would show a change.
_T_99 = {
    1: 63.657,
    2: 9.925,
    3: 5.841,
    4: 4.604,
    5: 4.032,
    6: 3.707,
    8: 3.355,
    10: 3.169,
    15: 2.947,
    30: 2.75,
}
# Runs in a row share the machine's temperature and load, so their spread understates that between two days.
_SMALLEST_CHANGE = 0.02


@dataclass(frozen=True)
class Difference:
    name: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Change:
    workload: str
    depth: int
    prompt_tokens: int
    concurrency: int
    metric: str
    a: float | None
    b: float | None
    change: float | None
    """As a share of `a`, like `noise`."""
    noise: float | None
    verdict: Verdict


@dataclass(frozen=True)
class Comparison:
    stack: list[Difference]
    changes: list[Change]
    only_in_a: list[str]
    only_in_b: list[str]


def noise(a: Sequence[float], b: Sequence[float]) -> float | None:
    """The largest difference that chance explains, by Student's t-test on one value a run."""
    if min(len(a), len(b)) < 2:
        return None
    freedom = len(a) + len(b) - 2
    pooled = ((len(a) - 1) * variance(a) + (len(b) - 1) * variance(b)) / freedom
    t = _T_99[max(known for known in _T_99 if known <= freedom)]
    return t * math.sqrt(pooled * (1 / len(a) + 1 / len(b)))


def _judge(metric: str, a: Result, b: Result) -> tuple[float | None, float | None, Verdict]:
    before, after = getattr(a, metric), getattr(b, metric)
    if not before or after is None:
        return None, None, "not comparable"
    difference = after - before
    if metric in ("ttft_s", "prefill_tok_s") and "cold-cache-hit" in a.flags + b.flags:
        return difference / before, None, "not comparable"
    runs_a, runs_b = (result.spread[metric].runs if metric in result.spread else [] for result in (a, b))
    chance = noise(runs_a, runs_b)
    if chance is None:
        return difference / before, None, "too few runs"
    limit = max(chance, _SMALLEST_CHANGE * before)
    verdict: Verdict = "within noise"
    if min(abs(difference), abs(mean(runs_b) - mean(runs_a))) > limit:
        verdict = "better" if (difference > 0) == _HIGHER_IS_BETTER[metric] else "worse"
    return difference / before, limit / before, verdict


def _changes(a: Result, b: Result) -> Iterator[Change]:
    for metric in _HIGHER_IS_BETTER:
        before, after = getattr(a, metric), getattr(b, metric)
        if (before, after) != (None, None) and not (metric.startswith("aggregate") and a.concurrency == 1):
            change, limit, verdict = _judge(metric, a, b)
            yield Change(*a.case, metric, before, after, change, limit, verdict)


def compare(a: Benchmark, b: Benchmark) -> Comparison:
    facts_a, facts_b = flatten(a.stack), flatten(b.stack)
    cases_a, cases_b = ({result.case: result for result in side.results} for side in (a, b))
    return Comparison(
        stack=[
            Difference(name, facts_a.get(name), facts_b.get(name))
            for name in facts_a | facts_b
            if name != "time" and facts_a.get(name) != facts_b.get(name)
        ],
        changes=[
            change for case in cases_a if case in cases_b for change in _changes(cases_a[case], cases_b[case])
        ],
        only_in_a=[str(case) for case in cases_a if case not in cases_b],
        only_in_b=[str(case) for case in cases_b if case not in cases_a],
    )
