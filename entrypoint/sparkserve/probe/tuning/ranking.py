"""Order the trials by one figure, and choose the fastest whose answers are as good as any."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean, median
from typing import Any

from sparkserve.probe.compare import HIGHER_IS_BETTER, Judgement, weigh
from sparkserve.probe.quality.compare import compare
from sparkserve.probe.quality.scores import Evaluation, loss_per_token
from sparkserve.probe.results import Case, Result
from sparkserve.probe.tuning.trial import Trial

METRICS = {
    "total": "aggregate_decode_tok_s",
    "decode": "decode_tok_s",
    "prefill": "prefill_tok_s",
    "ttft": "ttft_s",
}


@dataclass(frozen=True)
class Standing:
    trial: Trial
    figure: float
    runs: list[float]
    against_first: Judgement | None
    """None for the first itself."""
    loss: float | None
    flaw: str | None
    """What is wrong with its answers."""


@dataclass(frozen=True)
class Ranking:
    metric: str
    cases: list[Case]
    """Those that every ranked trial has."""
    standings: list[Standing]
    """The fastest first, but any with a flaw after all that have none."""
    unranked: list[Trial]

    @property
    def winner(self) -> Standing | None:
        return next((each for each in self.standings if not each.flaw), None)

    @property
    def current(self) -> Standing | None:
        return next((each for each in self.standings if each.trial.is_current), None)

    @property
    def is_worth_keeping(self) -> bool:
        """Whether there is a winner that the current settings, if they were tried, fall short of."""
        current = self.current
        if self.winner is None or current is None or current.flaw:
            return self.winner is not None
        return current.against_first is not None and current.against_first.verdict == "worse"

    def as_json(self) -> dict[str, Any]:
        ranked = [
            {
                "figure": each.figure,
                "runs": each.runs,
                "against_first": each.against_first and asdict(each.against_first),
                "loss_per_token": each.loss,
                "flaw": each.flaw,
                **each.trial.model_dump(mode="json"),
            }
            for each in self.standings
        ]
        return {
            "format": 1,
            "metric": self.metric,
            "winner": self.winner and self.winner.trial.values,
            "worth_keeping": self.is_worth_keeping,
            "ranked": ranked,
            "unranked": [trial.model_dump(mode="json") for trial in self.unranked],
        }


def results_of(trial: Trial, metric: str) -> dict[Case, Result]:
    """The cases in which a trial has this figure. A time with a cached prompt in it does not count."""
    results = trial.benchmark.results if trial.benchmark and trial.is_measured else []
    reads = metric in ("ttft_s", "prefill_tok_s")
    return {
        result.case: result
        for result in results
        if metric in result.spread
        and result.spread[metric].min > 0
        and not (reads and "cold-cache-hit" in result.flags)
    }


def _runs(trial: Trial, metric: str, cases: Sequence[Case]) -> list[float]:
    """One value a run: the geometric mean of the cases, so that each counts alike whatever its scale."""
    results = results_of(trial, metric)
    by_case = [results[case].spread[metric].runs for case in cases]
    return [geometric_mean(run) for run in zip(*by_case, strict=False)]


def _flaw(trial: Trial, best: Evaluation | None) -> str | None:
    if trial.failed_checks:
        return f"fails {', '.join(trial.failed_checks)}"
    if trial.evaluation is None:
        # A server may offer no logprobs at all, and then no trial has them.
        damaged = any(finding.code == "bad-logprobs" for finding in trial.findings)
        return "its likelihood could not be scored" if best or damaged else None
    changes = compare(best, trial.evaluation).changes if best else []
    if changes and changes[0].verdict == "worse":
        return f"its loss is {changes[0].b - changes[0].a:.4f} higher than the lowest"
    return None


def rank(trials: Sequence[Trial], metric: str) -> Ranking:
    measured = [trial for trial in trials if results_of(trial, metric)]
    known = [results_of(trial, metric) for trial in measured]
    cases = [case for case in next(iter(known), ()) if all(case in each for each in known)]
    if not cases:
        return Ranking(metric, [], [], list(trials))
    evaluations = [trial.evaluation for trial in measured if trial.evaluation]
    best = min(evaluations, key=lambda each: loss_per_token(each.passages), default=None)
    higher = HIGHER_IS_BETTER[metric]
    rows = [(trial, _runs(trial, metric, cases), _flaw(trial, best)) for trial in measured]
    rows.sort(key=lambda row: (row[2] is not None, median(row[1]) * (-1 if higher else 1)))
    first = rows[0][1]
    standings = [
        Standing(
            trial,
            figure=median(runs),
            runs=runs,
            against_first=weigh(median(first), median(runs), first, runs, higher) if place else None,
            loss=loss_per_token(trial.evaluation.passages) if trial.evaluation else None,
            flaw=flaw,
        )
        for place, (trial, runs, flaw) in enumerate(rows)
    ]
    return Ranking(metric, cases, standings, [trial for trial in trials if not results_of(trial, metric)])
