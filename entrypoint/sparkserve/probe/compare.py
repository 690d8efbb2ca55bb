"""Two benchmarks side by side: what differs in the stack, and which changes exceed the noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mean, variance
from typing import Any, Literal

from sparkserve.probe.results import Benchmark, Result, Situation
from sparkserve.probe.stack import flatten

Verdict = Literal["better", "worse", "within noise", "too few runs", "not comparable"]

HIGHER_IS_BETTER = {
    "ttft_s": False,
    "warm_ttft_s": False,
    "prefill_tok_s": True,
    "decode_tok_s": True,
    "aggregate_decode_tok_s": True,
    "spec_acceptance_rate": True,
}
_IN_SITUATIONS = {"decode_tok_s": True, "longest_pause_s": False, "ttft_s": False}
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
    more_runs: int | None = None
    """On each side, to settle a change of this size that is within the noise."""


@dataclass(frozen=True)
class Judgement:
    change: float | None
    noise: float | None
    verdict: Verdict
    more_runs: int | None = None


@dataclass(frozen=True)
class SituationChange:
    situation: str
    metric: str
    a: float
    b: float
    judgement: Judgement


@dataclass(frozen=True)
class Comparison:
    stack: list[Difference]
    changes: list[Change]
    only_in_a: list[str]
    only_in_b: list[str]
    situations: list[SituationChange] = field(default_factory=list)


def t_99(freedom: int) -> float:
    return _T_99[max(known for known in _T_99 if known <= freedom)]


def times_as_many(difference: float, chance: float) -> float:
    """How many times the observations would shrink what chance explains to the size of this difference."""
    return (chance / difference) ** 2


def noise(a: Sequence[float], b: Sequence[float]) -> float | None:
    """The largest difference that chance explains, by Student's t-test on one value a run."""
    if min(len(a), len(b)) < 2:
        return None
    freedom = len(a) + len(b) - 2
    pooled = ((len(a) - 1) * variance(a) + (len(b) - 1) * variance(b)) / freedom
    return t_99(freedom) * math.sqrt(pooled * (1 / len(a) + 1 / len(b)))


def _more_runs(difference: float, chance: float, a: int, b: int) -> int | None:
    """Count the runs to add to each side, if the spread stays as it is. None beyond a thousand."""
    deviation = chance / (t_99(a + b - 2) * math.sqrt(1 / a + 1 / b))
    for more in range(1, 1001):
        if t_99(a + b + 2 * more - 2) * deviation * math.sqrt(1 / (a + more) + 1 / (b + more)) < difference:
            return more
    return None


def weigh(
    before: float, after: float, a: Sequence[float], b: Sequence[float], higher_is_better: bool
) -> Judgement:
    """Judge a change between two medians by the runs behind them."""
    if not before:
        return Judgement(None, None, "not comparable")
    difference, chance = after - before, noise(a, b)
    if chance is None:
        return Judgement(difference / before, None, "too few runs")
    floor, size = _SMALLEST_CHANGE * before, min(abs(difference), abs(mean(b) - mean(a)))
    if size > (limit := max(chance, floor)):
        verdict: Verdict = "better" if (difference > 0) == higher_is_better else "worse"
        return Judgement(difference / before, limit / before, verdict)
    more = _more_runs(size, chance, len(a), len(b)) if size > floor else None
    return Judgement(difference / before, limit / before, "within noise", more)


def _runs(metric: str, measured: Result | Situation) -> list[float]:
    return measured.spread[metric].runs if metric in measured.spread else []


def judge(metric: str, a: Result, b: Result) -> Judgement:
    """Say whether a figure of B is better or worse than A's, or within the noise."""
    before, after = getattr(a, metric), getattr(b, metric)
    if not before or after is None:
        return Judgement(None, None, "not comparable")
    if metric in ("ttft_s", "prefill_tok_s") and "cold-cache-hit" in a.flags + b.flags:
        return Judgement((after - before) / before, None, "not comparable")
    return weigh(before, after, _runs(metric, a), _runs(metric, b), HIGHER_IS_BETTER[metric])


def _situation_changes(a: Situation, b: Situation) -> Iterator[SituationChange]:
    for metric, higher_is_better in _IN_SITUATIONS.items():
        if metric in a.medians and metric in b.medians:
            before, after = a.medians[metric], b.medians[metric]
            judgement = weigh(before, after, _runs(metric, a), _runs(metric, b), higher_is_better)
            yield SituationChange(str(a), metric, before, after, judgement)


def _changes(a: Result, b: Result) -> Iterator[Change]:
    for metric in HIGHER_IS_BETTER:
        before, after = getattr(a, metric), getattr(b, metric)
        if (before, after) != (None, None) and not (metric.startswith("aggregate") and a.concurrency == 1):
            yield Change(*a.case, metric, before, after, **vars(judge(metric, a, b)))


def stack_differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    facts_a, facts_b = flatten(a), flatten(b)
    return [
        Difference(name, facts_a.get(name), facts_b.get(name))
        for name in facts_a | facts_b
        if name != "time" and facts_a.get(name) != facts_b.get(name)
    ]


def compare(a: Benchmark, b: Benchmark) -> Comparison:
    named_a, named_b = ({str(each): each for each in side.situations} for side in (a, b))
    cases_a, cases_b = ({result.case: result for result in side.results} for side in (a, b))
    return Comparison(
        stack=stack_differences(a.stack, b.stack),
        changes=[
            change for case in cases_a if case in cases_b for change in _changes(cases_a[case], cases_b[case])
        ],
        only_in_a=[str(case) for case in cases_a if case not in cases_b]
        + [name for name in named_a if name not in named_b],
        only_in_b=[str(case) for case in cases_b if case not in cases_a]
        + [name for name in named_b if name not in named_a],
        situations=[
            change
            for name in named_a
            if name in named_b
            for change in _situation_changes(named_a[name], named_b[name])
        ],
    )
