"""The trials of a recipe's last tuning, saved one by one, and the time that the rest will take."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from statistics import mean
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparkserve.base.files import read_text, write_atomically
from sparkserve.base.findings import refuse
from sparkserve.probe.tuning.trial import Trial

_MAX_BYTES = 256 * 2**20


class Journal(BaseModel, frozen=True):
    format: Literal[1] = 1
    finished: bool = False
    trials: list[Trial] = []

    def resumed(self, planned: Trial) -> Trial | None:
        """The result that an unfinished tuning already has of this trial."""
        for done in () if self.finished else self.trials:
            if done.slot == planned.slot:
                return done.model_copy(update={"is_current": planned.is_current})
        return None

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, self.model_dump_json(), durable=True, sole_writer=True)


def read_journal(path: Path) -> Journal:
    if not path.exists():
        return Journal()
    try:
        return Journal.model_validate_json(read_text(path, limit=_MAX_BYTES))
    except ValidationError as problem:
        message = f"{path} is damaged or from another version: {problem.errors()[0]['msg']}"
        raise refuse("state-corrupt", message, "Give --fresh to begin again.") from None


def estimate(trials: int, boots: int, seen: Sequence[Trial], last_boot_s: float | None) -> str:
    """Say how long so many trials and boots will take, by the trials seen and the recipe's last boot."""
    work = f"{trials} trial{'s' * (trials != 1)} and {boots} boot{'s' * (boots != 1)} to go"
    boot_times = [trial.boot_s for trial in seen if trial.boot_s] or [last_boot_s or 0]
    measuring_times = [trial.measuring_s for trial in seen if trial.measuring_s]
    if not (seconds := boots * mean(boot_times) + trials * mean(measuring_times or [0])):
        return f"{work}. The first trial will show how long that takes."
    time = timedelta(seconds=round(seconds))
    if not measuring_times:
        return f"{work}: about {time} for the boots, plus the measuring."
    return f"{work}: about {time}" + ("." if any(boot_times) or not boots else ", plus the boots.")
