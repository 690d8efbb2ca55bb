"""Resolve `wheels.in` into `wheels.lock`: the only code that moves a version."""

import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sparkserve.base.console import say
from sparkserve.base.files import sha256_of, write_atomically
from sparkserve.base.findings import Finding, Refusal, error, has_errors, nearest, refuse, warning
from sparkserve.lock.check import allowed_clashes, check_lock
from sparkserve.lock.indexes import Sources, Wheel
from sparkserve.lock.lockfile import Lock, Pin, parse_lock, read_text, render_lock
from sparkserve.lock.targets import GLIBC_MINOR, TARGETS, Target, target_for
from sparkserve.lock.uv import run_uv

_RESOLVED = re.compile(r"([\w.-]+)==(\S+)\s*(?:# via (.*))?")
_SPARK = target_for("aarch64", "3.12")
_INPUT = ""
"""Stands for the input file among those that require a package."""


@dataclass(frozen=True)
class Change:
    name: str
    old: str | None
    new: str | None
    required_by: tuple[str, ...] = ()
    """The packages of the new lock that ask for it, and the input file if that does."""

    def __str__(self) -> str:
        if self.old is None:
            reason = f", required by {', '.join(self.required_by)}" if self.required_by else ""
            return f"added    {self.name} {self.new}{reason}"
        if self.new is None:
            return f"removed  {self.name} {self.old}"
        if self.old == self.new:
            return f"rehashed {self.name} {self.new} (same version, other wheels)"
        return f"moved    {self.name} {self.old} -> {self.new}"


@dataclass(frozen=True)
class _Release:
    version: str
    required_by: frozenset[str]


def _resolve(
    wanted: str, target: Target, preferred: Mapping[str, str], sources: Sources, *options: str
) -> dict[str, _Release]:
    with tempfile.TemporaryDirectory(prefix="sparkserve-lock-") as scratch:
        wanted_file, output = Path(scratch, "wheels.in"), Path(scratch, "resolved.txt")
        wanted_file.write_text(wanted, encoding="utf-8")
        # uv keeps the versions that it finds in its output file wherever the input allows.
        output.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()))
        run_uv(
            [
                *(
                    "pip",
                    "compile",
                    str(wanted_file),
                    f"--output-file={output}",
                    f"--python={sys.executable}",
                ),
                *("--no-header", "--annotation-style=line", "--only-binary=:all:", *options),
                f"--python-version={target.python}",
                f"--python-platform={target.machine}-manylinux_2_{GLIBC_MINOR}",
                *([] if sources.settings.indexes else ["--no-index"]),
            ],
            sources.settings,
            code="lock-unresolvable",
            task=f"resolve for {target}",
            fix="Change the input file. The lock was left as it was.",
        )
        lines = [_RESOLVED.fullmatch(line) for line in output.read_text().splitlines()]
    if not lines or not all(lines):
        fix = "List packages by name. Put a wheel of your own in a folder and pass --find-links FOLDER."
        raise refuse("lock-unpinned", "the input is empty, or names a URL or path instead of a package", fix)
    return {line[1]: _Release(line[2], _askers(line[3] or "")) for line in lines if line}


def _askers(annotation: str) -> frozenset[str]:
    """Read uv's note: packages, and `-r FILE` for the input."""
    named = (each for each in annotation.split(", ") if each and not each.startswith("-c "))
    return frozenset(_INPUT if each.startswith("-r ") else each for each in named)


def _marker(targets: Collection[Target]) -> str:
    if len(targets) == len(TARGETS):
        return ""
    for field, variable in (("python", "python_version"), ("machine", "platform_machine")):
        value = getattr(next(iter(targets)), field)
        if set(targets) == {target for target in TARGETS if getattr(target, field) == value}:
            return f'{variable} == "{value}"'
    return " or ".join(
        f'(python_version == "{t.python}" and platform_machine == "{t.machine}")' for t in targets
    )


def _one_wheel_each(wheels: Iterable[Wheel], targets: Sequence[Target]) -> list[Wheel] | None:
    """The best wheels such that each target can install exactly one of them, which leaves pip no choice."""
    by_name = {wheel.name: wheel for wheel in reversed(list(wheels))}
    options = [target.fitting(by_name) for target in targets]
    for choice in map(set, product(*options)):
        if all(len(choice.intersection(names)) == 1 for names in options):
            return [by_name[name] for name in sorted(choice)]
    return None


def _pin(
    name: str, version: str, targets: Sequence[Target], sources: Sources, old: Pin | None
) -> Pin | Finding:
    wheels, problems = sources.find(name, version)
    if problems:
        return error("index-unreadable", problems[0], "Check the network and `pip config list`.")
    hashed = [
        Wheel(w.name, w.location, sha256_of(w.location) if isinstance(w.location, Path) else w.sha256)
        for w in wheels
    ]
    # A wheel that was added to a release later must not displace the one that is known to work.
    known = [wheel for wheel in hashed if old and wheel.sha256 in old.hashes]
    chosen = _one_wheel_each(known, targets) or _one_wheel_each((w for w in hashed if w.sha256), targets)
    if chosen is None:
        message = (
            f"{name}=={version} lacks one wheel with a sha256 for each of {', '.join(map(str, targets))}"
        )
        return error(
            "lock-no-wheel", message, "Pin another version, or supply wheels with --find-links FOLDER."
        )
    hashes = tuple(str(wheel.sha256) for wheel in chosen)
    return Pin(name, version, hashes, _marker(targets), tuple(wheel.name for wheel in chosen))


def _kept_pins(old: Lock | None, upgrade: Collection[str], upgrade_all: bool) -> list[Pin]:
    pins = old.pins if old else ()
    names = {canonicalize_name(name) for name in upgrade}
    for name in sorted(names - {pin.name for pin in pins}):
        close = nearest(name, (pin.name for pin in pins))
        fix = (
            f"Did you mean {close}?"
            if close
            else "Add it to the input file and run `sparkserve lock update`."
        )
        raise refuse("lock-unknown-package", f"the lock has no package named {name}", fix)
    return [] if upgrade_all else [pin for pin in pins if pin.name not in names]


def resolve_pins(
    input_file: Path,
    old: Lock | None,
    sources: Sources,
    upgrade: Collection[str] = (),
    upgrade_all: bool = False,
) -> list[Pin]:
    """Resolve pins for every target. Versions stay as in `old` unless the input or the caller moves them."""
    return _resolve_all(input_file, old, sources, upgrade, upgrade_all)[0]


def _resolve_all(
    input_file: Path, old: Lock | None, sources: Sources, upgrade: Collection[str], upgrade_all: bool
) -> tuple[list[Pin], dict[str, set[str]]]:
    """The pins, and by package those that require it."""
    wanted = read_text(input_file)
    askers: dict[str, set[str]] = defaultdict(set)
    kept = _kept_pins(old, upgrade, upgrade_all)
    releases: dict[tuple[str, str], list[Target]] = defaultdict(list)
    agreed: dict[str, str] = {}
    for target in TARGETS:
        say(f"Resolving for {target}...")
        preferred = agreed | {pin.name: pin.version for pin in kept if pin.applies_to(target)}
        for name, release in _resolve(wanted, target, preferred, sources).items():
            agreed[name] = release.version
            releases[name, release.version].append(target)
            askers[name] |= {asker or input_file.name for asker in release.required_by}

    say(f"Choosing wheels for {len(releases)} releases...")
    before = {(pin.name, pin.version): pin for pin in kept}
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda r: _pin(r[0], r[1], releases[r], sources, before.get(r)), releases))
    if findings := [result for result in results if isinstance(result, Finding)]:
        raise Refusal(*dict.fromkeys(findings))
    return [result for result in results if isinstance(result, Pin)], askers


def _limits(input_file: Path) -> dict[str, tuple[Requirement, int]]:
    """The input's requirements that limit a version, each with its line."""
    found: dict[str, tuple[Requirement, int]] = {}
    for number, line in enumerate(read_text(input_file).split("\n"), 1):
        with suppress(InvalidRequirement):  # a comment or an option: uv has accepted the file
            if (requirement := Requirement(line.partition(" #")[0].strip())).specifier:
                found[canonicalize_name(requirement.name)] = requirement, number
    return found


def _held_back(
    input_file: Path,
    pins: Sequence[Pin],
    askers: Mapping[str, set[str]],
    named: Collection[str],
    sources: Sources,
) -> Iterator[Finding]:
    """Say which newer versions the input rules out, and why a named package did not reach its newest."""
    limits, locked = _limits(input_file), {pin.name: pin.version for pin in pins if pin.applies_to(_SPARK)}
    named = {canonicalize_name(name) for name in named}
    if not (names := sorted((limits.keys() | named) & locked.keys())):
        return
    say("Looking for newer versions...")
    try:
        newest = _resolve("\n".join(names), _SPARK, {}, sources, "--no-deps")
    except Refusal as refusal:
        yield warning(
            "lock-held-back", refusal.findings[0].message, "Nothing; newer versions were not looked up."
        )
        return
    for name in names:
        if Version(newer := newest[name].version) <= Version(locked[name]):
            continue
        held = f"{name} {newer} exists, but the lock has {locked[name]}"
        if name in limits and newer not in limits[name][0].specifier:
            requirement, line = limits[name]
            message = f"{held}: {input_file.name}, line {line} says {requirement}"
            yield warning("lock-held-back", message, "To move it, edit that line and update again.")
        elif name in named:
            others = ", ".join(sorted(askers[name] - {input_file.name})) or "what it requires itself"
            fix = f"To see which limit applies, add {name}>={newer} to {input_file.name} and update again."
            yield warning("lock-held-back", f"{held}, to agree with {others}", fix)


def changes(old: Sequence[Pin], new: Sequence[Pin]) -> list[Change]:
    def summary(pins: Sequence[Pin], name: str) -> tuple[str | None, set[str]]:
        mine = [pin for pin in pins if pin.name == name]
        versions = ", ".join(sorted({pin.version for pin in mine}))
        return versions or None, {digest for pin in mine for digest in pin.hashes}

    names = sorted({pin.name for pin in (*old, *new)})
    pairs = ((name, summary(old, name), summary(new, name)) for name in names)
    return [Change(name, before[0], after[0]) for name, before, after in pairs if before != after]


def update_lock(
    path: Path, input_file: Path, sources: Sources, upgrade: Collection[str], upgrade_all: bool, dry_run: bool
) -> tuple[list[Change], list[Finding]]:
    """Resolve the input into a lock. A new lock is written only if it passes `lock check`."""
    old = parse_lock(path)[0] if path.exists() else None
    pins, askers = _resolve_all(input_file, old, sources, upgrade, upgrade_all)
    say("Checking the result...")
    findings = check_lock(Lock(path, tuple(pins)), sources, allowed_clashes(path))
    findings += _held_back(input_file, pins, askers, upgrade, sources)
    if not dry_run and not has_errors(findings):
        comment = f"Made from {input_file.name} by `sparkserve lock update`. Do not edit."
        write_atomically(path, render_lock(pins, TARGETS, comment))
    changed = changes(old.pins if old else (), pins)
    return [replace(each, required_by=tuple(sorted(askers.get(each.name, ())))) for each in changed], findings
