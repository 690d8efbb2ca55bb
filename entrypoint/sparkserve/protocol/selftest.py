"""`selftest.json`, beside a recipe's state: what its last self-test found."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkserve.base.files import write_atomically
from sparkserve.base.findings import Finding, has_errors, refuse

RESULT_FILE = "selftest.json"


class Check(BaseModel):
    """One workload against the oracle. The figures are mean absolute logprob errors, in nats."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    name: str
    tokens: int
    error: float
    tolerance: float
    planted_error: float
    """Against an oracle with a deliberate mistake. It shows that the tolerance would catch one."""
    counted: tuple[str, int] | None = None
    """What the workload is there to cause, such as accepted drafts, and how many the server counted."""

    @property
    def fault(self) -> str | None:
        if not self.error <= self.tolerance:
            return "too far from the oracle"
        if not self.planted_error > self.tolerance:
            return "a planted mistake would pass too"
        if self.counted and not self.counted[1]:
            return f"no {self.counted[0]}"
        return None


class SelftestResult(BaseModel):
    """The outcome of one self-test.

    What a failed step would have given is left unset, and `findings` says why.
    """

    format: Literal[1] = 1
    recipe: str
    fingerprint: str
    started_at: float
    """In seconds since the epoch."""
    device: str | None = None
    model: str | None = None
    boot_seconds: dict[str, float] = {}
    """By phase."""
    slowest_request_seconds: float | None = None
    checks: list[Check] = []
    findings: list[Finding] = []

    @property
    def passed(self) -> bool:
        faults = any(check.fault for check in self.checks)
        return bool(self.checks) and not faults and not has_errors(self.findings)

    def as_json(self) -> dict[str, Any]:
        return {**self.model_dump(mode="json"), "passed": self.passed}


def write_result(folder: Path, result: SelftestResult) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / RESULT_FILE, result.model_dump_json(indent=1))


def read_result(folder: Path) -> SelftestResult | None:
    path = folder / RESULT_FILE
    try:
        return SelftestResult.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as invalid:
        message = f"{path} is damaged: {invalid.errors()[0]['msg']}"
        raise refuse("state-corrupt", message, f"Run `sparkserve selftest {folder.name}` again.") from None
