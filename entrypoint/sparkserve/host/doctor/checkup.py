"""The doctor's two visits: a brief one before each start, and a full one on request."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sparkserve.base.findings import Finding
from sparkserve.base.paths import cache_root
from sparkserve.host.doctor.facts import HostFacts
from sparkserve.host.doctor.gather import Runner, gather, run_locally
from sparkserve.host.doctor.judge import Needs, judge
from sparkserve.weights.source import hub_cache

_HARDWARE = ("system", "memory", "gpus", "docker", "folders", "load")


@dataclass(frozen=True)
class Checkup:
    facts: HostFacts
    findings: tuple[Finding, ...]

    def as_json(self) -> dict[str, object]:
        """Return what is fit to publish: no serial number, host name, or list of ports and processes."""
        facts = asdict(self.facts)
        return {
            "format": 1,
            **{name: facts[name] for name in _HARDWARE},
            "findings": [finding.as_json() for finding in self.findings],
        }


def before_start(
    needs: Needs, env: Mapping[str, str], runner: Runner = run_locally, *, paths: Sequence[Path | str] = ()
) -> list[Finding]:
    """Check a host briefly. For another host, `paths` names its caches, with the weights' first."""
    return judge(gather(runner, paths=paths or _caches(env), docker=needs.container), needs)


def full_checkup(
    env: Mapping[str, str],
    needs: Needs | None = None,
    runner: Runner = run_locally,
    *,
    load: bool = True,
    paths: Sequence[Path | str] = (),
) -> Checkup:
    """Check a host fully. With no recipe in view, what only some recipes need is a warning."""
    needs = needs or Needs()
    facts = gather(runner, paths=paths or _caches(env), load=load)
    findings = judge(facts, needs)
    # A host without any NVIDIA hardware can still serve the CPU recipes, natively if need be.
    cpu_only = not (facts.has_nvidia_smi or facts.nvidia_module or facts.system.dgx_name)
    return Checkup(
        facts,
        tuple(
            replace(finding, level="warning") if cpu_only or finding.code == "port-in-use" else finding
            for finding in findings
            if not (cpu_only and finding.code == "no-gpu-runtime")
        ),
    )


def _caches(env: Mapping[str, str]) -> list[Path]:
    return [hub_cache(env), cache_root()]
