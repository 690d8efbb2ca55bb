"""Order the trials by one figure, and choose the fastest whose answers are as good as any."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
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
    later_rounds: list[Trial]
    figure: float
    runs: list[float]
    """One value a run, or one a boot where the ranking goes by rounds."""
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
    by_rounds: bool = False
    """Every ranked trial was booted more than once, so the noise is that between boots."""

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
                "later_rounds": [trial.model_dump(mode="json") for trial in each.later_rounds],
            }
            for each in self.standings
        ]
        return {
            "format": 1,
            "metric": self.metric,
            "by_rounds": self.by_rounds,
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


def _by_combination(trials: Sequence[Trial], metric: str) -> tuple[list[list[Trial]], list[Trial]]:
    """Return the rounds of each combination that never failed, and the first failure of each other one."""
    combinations = defaultdict(list)
    for trial in trials:
        combinations[trial.key].append(trial)
    sound, failed = [], []
    for rounds in combinations.values():
        if failures := [trial for trial in rounds if not results_of(trial, metric)]:
            failed.append(failures[0])
        else:
            sound.append(rounds)
    return sound, failed


def rank(trials: Sequence[Trial], metric: str) -> Ranking:
    sound, failed = _by_combination(trials, metric)
    known = [results_of(trial, metric) for rounds in sound for trial in rounds]
    cases = [case for case in next(iter(known), ()) if all(case in each for each in known)]
    if not cases:
        return Ranking(metric, [], [], [*(rounds[0] for rounds in sound), *failed])
    evaluations = [rounds[0].evaluation for rounds in sound if rounds[0].evaluation]
    best = min(evaluations, key=lambda each: loss_per_token(each.passages), default=None)
    higher, by_rounds = HIGHER_IS_BETTER[metric], all(len(rounds) > 1 for rounds in sound)

    def standing(rounds: list[Trial]) -> Standing:
        trial, boots = rounds[0], [_runs(each, metric, cases) for each in rounds]
        runs = [median(boot) for boot in boots] if by_rounds else boots[0]
        return Standing(
            trial,
            later_rounds=rounds[1:],
            figure=median(runs),
            runs=runs,
            against_first=None,
            loss=loss_per_token(trial.evaluation.passages) if trial.evaluation else None,
            flaw=next(filter(None, (_flaw(each, best) for each in rounds)), None),
        )

    first, *others = sorted(
        map(standing, sound), key=lambda each: (each.flaw is not None, each.figure * (-1 if higher else 1))
    )
    judged = [
        replace(each, against_first=weigh(first.figure, each.figure, first.runs, each.runs, higher))
        for each in others
    ]
    return Ranking(metric, cases, [first, *judged], failed, by_rounds)
