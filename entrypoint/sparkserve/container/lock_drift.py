"""Which image this is, and whether its packages are still the lock's, judged by their folders' names."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

from sparkserve.base.findings import Finding, error, refuse, warning
from sparkserve.base.paths import project_root
from sparkserve.lock.lockfile import parse_lock
from sparkserve.lock.targets import running_target

ALLOW_DRIFT = "ALLOW_LOCK_DRIFT"

_OURS = {"sparkserve", "sparkserve-mods"}
_MOST_NAMED = 10


@dataclass(frozen=True)
class BuildInfo:
    fingerprint: str
    cache_key: str
    """Changes with the lock, the base and the mods, but not with a recipe."""


NO_BUILD_INFO = BuildInfo("none (this environment was not built from the lock)", "unstamped")


@cache
def read_build_info(prefix: Path = Path(sys.prefix)) -> BuildInfo:
    path = prefix / "sparkserve-stamp.json"
    if not path.exists():
        return NO_BUILD_INFO
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] != 1:
            raise ValueError(f"format {stored['format']}")
        return BuildInfo(stored["fingerprint"], stored["cache_key"])
    except (ValueError, KeyError, TypeError) as problem:
        fix = "Run `sparkserve image build --no-cache`; in native mode, delete that environment's folder."
        raise refuse("stamp-unreadable", f"cannot read {path}: {problem}", fix) from None


def locked_versions(lock: Path) -> dict[str, str]:
    """Return the version that the lock pins for each package on this interpreter."""
    parsed, _ = parse_lock(lock)  # faults of form are for `lock check` and the build to report
    return {pin.name: pin.version for pin in parsed.pins_for(running_target())}


def installed_versions(folders: Iterable[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, folders):
        for entry in sorted(os.listdir(folder)):
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").rpartition("-")
                versions.setdefault(canonicalize_name(name), version)
    return versions


def _some(items: list[str]) -> str:
    rest = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def compare_versions(locked: Mapping[str, str], installed: Mapping[str, str], strict: bool) -> list[Finding]:
    moved = [
        f"{name} is {installed.get(name, 'missing')} instead of {version}"
        for name, version in locked.items()
        if canonicalize_version(installed.get(name, "")) != canonicalize_version(version)
    ]
    added = [f"{name} {installed[name]}" for name in sorted(installed.keys() - locked.keys() - _OURS)]
    fix = "Start a fresh container. `sparkserve image verify` lists changes; `lock freeze` keeps them."
    findings = []
    if moved:
        message = f"packages differ from wheels.lock: {_some(moved)}"
        allow = f"{fix} To start anyway, set {ALLOW_DRIFT}=1."
        findings.append(
            error("lock-drift", message, allow) if strict else warning("lock-drift", message, fix)
        )
    if added:
        findings.append(warning("lock-extra", f"packages that wheels.lock lacks: {_some(added)}", fix))
    return findings


def check_versions(environ: Mapping[str, str]) -> list[Finding]:
    """Compare the installed packages with the lock.

    A moved or missing package is an error only where the environment was built from the lock.
    """
    strict = read_build_info() is not NO_BUILD_INFO and environ.get(ALLOW_DRIFT) != "1"
    return compare_versions(
        locked_versions(project_root() / "wheels.lock"), installed_versions(sys.path), strict
    )


# Earlier names.
Stamp = BuildInfo
read_stamp = read_build_info
UNSTAMPED = NO_BUILD_INFO
