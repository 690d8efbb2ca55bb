"""One combination of settings: its benchmark and its short check of quality."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from time import monotonic

from pydantic import BaseModel

from sparkserve.base.findings import Finding, Refusal, has_errors
from sparkserve.probe.bench import Settings, bench
from sparkserve.probe.progress import Progress
from sparkserve.probe.quality import evaluate
from sparkserve.probe.quality.scores import Evaluation
from sparkserve.probe.results import Benchmark
from sparkserve.probe.smoke import smoke
from sparkserve.probe.target import Target


class Trial(BaseModel, frozen=True):
    values: dict[str, str]
    """As they may be shown."""
    key: str
    """A hash of what is started and measured. An interrupted tuning knows its trials by it."""
    round: int = 1
    """Which of this combination's boots it is."""
    is_current: bool = False
    """These values change nothing in the user's settings."""
    boot_s: float | None = None
    measuring_s: float | None = None
    benchmark: Benchmark | None = None
    failed_checks: list[str] = []
    evaluation: Evaluation | None = None
    findings: list[Finding] = []
    """Why it did not start, and what went wrong while it was measured."""

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.values.items())

    @property
    def slot(self) -> tuple[str, int]:
        return self.key, self.round

    @property
    def is_measured(self) -> bool:
        """Whether its benchmark ran to the end without a failure."""
        return bool(self.benchmark and self.benchmark.results and not has_errors(self.benchmark.findings))

    def with_findings(self, *findings: Finding) -> "Trial":
        return self.model_copy(update={"findings": [*self.findings, *findings]})


def measure(
    trial: Trial, target: Target, settings: Settings, watching: Callable[[], AbstractContextManager[Progress]]
) -> Trial:
    """Measure the server that runs this trial. Ctrl-C raises KeyboardInterrupt: half a trial is no use."""
    began = monotonic()
    try:
        with watching() as progress:
            benchmark = bench(target, settings, progress)
        if benchmark.interrupted:
            raise KeyboardInterrupt
        trial = trial.model_copy(update={"benchmark": benchmark}).with_findings(*benchmark.findings)
        if not trial.is_measured:
            return trial
        # The likelihood judges how the model reads. Only answers show a fault in how it writes.
        with watching() as progress:
            checks = smoke(replace(target, capabilities=frozenset({"chat"})), progress=progress)
        failed = [outcome.check for outcome in checks.outcomes if outcome.status == "failed"]
        trial = trial.model_copy(update={"failed_checks": failed})
        with watching() as progress:
            evaluation = evaluate.evaluate(target, evaluate.Settings(suites=["logprobs"]), progress)
    except Refusal as refusal:
        return trial.with_findings(*refusal.findings)
    if evaluation.interrupted:
        raise KeyboardInterrupt
    whole = None if has_errors(evaluation.findings) else evaluation
    update = {"evaluation": whole, "measuring_s": monotonic() - began}
    return trial.model_copy(update=update).with_findings(*evaluation.findings)
