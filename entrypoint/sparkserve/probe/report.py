"""One Markdown file with a host's checkup, the smoke checks and a benchmark, and then their data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sparkserve.base.findings import Finding, has_errors
from sparkserve.probe.bench import Settings
from sparkserve.probe.limits.budget import Budget
from sparkserve.probe.limits.kernels import KernelRun
from sparkserve.probe.markdown import (
    benchmark_markdown,
    escape,
    facts_list,
    findings_markdown,
    folded,
    literal,
    selftest_markdown,
    smoke_markdown,
)
from sparkserve.probe.results import Benchmark
from sparkserve.probe.smoke import Smoke
from sparkserve.protocol.selftest import SelftestResult

FULL = Settings(concurrency=(1, 4), workloads=("prose", "code"), preferred_prompt_tokens=(512, 2048, 16384))
QUICK = Settings(output_tokens=32, runs=2, preferred_prompt_tokens=(256,))


@dataclass(frozen=True)
class Report:
    """What `sparkserve report` writes. A part that could not be run is None, and `findings` says why."""

    doctor: Mapping[str, Any] | None
    smoke: Smoke | None
    bench: Benchmark | None
    findings: Sequence[Finding]
    selftests: Sequence[SelftestResult] = ()
    """The last one of each recipe on this host."""
    kernels: KernelRun | None = None
    budget: Budget | None = None
    left_out: Sequence[str] = ()
    """The parts that applied and were not run, each with its reason."""

    def without(self, part: str, reason: str) -> "Report":
        return replace(self, left_out=[*self.left_out, f"{part} ({reason})"])

    @property
    def interrupted(self) -> bool:
        return any(finding.code == "interrupted" for finding in self.findings)

    @property
    def skipped(self) -> list[str]:
        outcomes = self.smoke.outcomes if self.smoke else []
        count = sum(outcome.status == "skipped" for outcome in outcomes)
        return [f"{count} of {len(outcomes)} smoke checks"] * bool(count) + list(self.left_out)

    @property
    def verdict(self) -> str:
        skipped = f" Skipped: {'; '.join(self.skipped)}." if self.skipped else ""
        if not self.passed:
            return f"Not everything passed.{skipped}"
        return (
            f"Nothing failed, but not everything was checked.{skipped}" if skipped else "Everything passed."
        )

    @property
    def passed(self) -> bool:
        """Whether all that ran has passed."""
        if not (self.smoke and self.smoke.passed) or (self.smoke.chats and not self.bench):
            return False
        return all(test.passed for test in self.selftests) and not has_errors(self.findings)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": 1,
            "passed": self.passed,
            "skipped": self.skipped,
            "findings": [finding.as_json() for finding in self.findings],
            "doctor": self.doctor,
            "selftests": [test.as_json() for test in self.selftests],
            "smoke": self.smoke and self.smoke.as_json(),
            "bench": self.bench and self.bench.model_dump(mode="json"),
            "budget": self.budget and asdict(self.budget),
            "kernels": self.kernels and self.kernels.model_dump(mode="json"),
        }

    def markdown(self) -> str:
        host = {
            name: value for name, value in (self.doctor or {}).items() if name not in ("format", "findings")
        }
        tests = [
            f"{selftest_markdown(test)}\n\n{findings_markdown(test.findings)}".strip()
            for test in self.selftests
        ]
        sections = {
            "Findings": findings_markdown(self.findings) or "None.",
            **({"Self-test": "\n\n".join(tests)} if tests else {}),
            "Smoke": self.smoke and smoke_markdown(self.smoke.outcomes),
            "Bench": self.bench and benchmark_markdown(self.bench),
            **({"Byte budget": self.budget.markdown()} if self.budget else {}),
            **({"Kernels": self.kernels.markdown()} if self.kernels else {}),
            "Doctor": host and folded("The host's facts, with sizes in bytes", facts_list(host)),
            # On one line and last, which is where `bench compare` looks. No line of it can close the fence.
            "Data": folded("JSON", f"```json\n{json.dumps(self.as_json())}\n```"),
        }
        title = "# sparkserve report" + (f": {literal(self.smoke.model)}" if self.smoke else "")
        body = (f"## {heading}\n\n{text or 'Not run: see above.'}" for heading, text in sections.items())
        return "\n\n".join([title, escape(self.verdict), *body]) + "\n"
