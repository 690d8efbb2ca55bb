"""The platforms that a lock must cover."""

import platform
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename

from sparkserve.base.findings import refuse

GLIBC_MINOR = 35
"""A wheel may need at most glibc 2.35, that of Ubuntu 22.04."""

_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Target:
    machine: str
    python: str

    def __str__(self) -> str:
        return f"{self.machine}-{self.python}"

    def environment(self) -> dict[str, str]:
        """The values of requirement markers."""
        return {
            "implementation_name": "cpython",
            "implementation_version": f"{self.python}.0",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }

    def fitting(self, wheel_names: Iterable[str]) -> list[str]:
        """The wheels that install here, in the order that pip prefers them."""
        ranks = _tag_ranks(self)
        ranked = []
        for name in wheel_names:
            _, _, build, tags = parse_wheel_filename(name)
            if fits := [ranks[tag] for tag in tags if tag in ranks]:
                ranked.append((-min(fits), build, name))
        return [name for _, _, name in sorted(ranked, reverse=True)]


TARGETS = tuple(Target(machine, python) for python in ("3.11", "3.12") for machine in ("x86_64", "aarch64"))


@cache
def _tag_ranks(target: Target) -> dict[Tag, int]:
    platforms = []
    for minor in range(GLIBC_MINOR, 4, -1):
        platforms.append(f"manylinux_2_{minor}_{target.machine}")
        if minor in _OLD_MANYLINUX:
            platforms.append(f"{_OLD_MANYLINUX[minor]}_{target.machine}")
    platforms.append(f"linux_{target.machine}")
    version = tuple(map(int, target.python.split(".")))
    abi = "cp" + target.python.replace(".", "")
    tags = [*cpython_tags(version, [abi], platforms), *compatible_tags(version, abi, platforms)]
    return {tag: rank for rank, tag in reversed(list(enumerate(tags)))}


def target_for(machine: str, python: str) -> Target:
    """Return the lock's target for a machine and a Python version. `machine` may be Docker's name for it."""
    target = Target(_MACHINES.get(machine, machine), python)
    if target not in TARGETS:
        raise refuse(
            "unsupported-target",
            f"the lock has no wheels for Python {python} on {target.machine}",
            f"Use one of: {', '.join(map(str, TARGETS))}.",
        )
    return target


def default_targets(covered: Sequence[Target]) -> list[Target]:
    """Return the target of this machine.

    A Spark's own Python is the image's, as a Debian host's is that of its local base.
    """
    if len(covered) == 1:
        return list(covered)
    running = running_target()
    return [running if running in covered else target_for(running.machine, "3.12")]


def running_target() -> Target:
    """Return this interpreter's target, whether or not the lock covers it."""
    return Target(platform.machine(), f"{sys.version_info.major}.{sys.version_info.minor}")
