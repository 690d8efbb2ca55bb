"""Resolve `wheels.in` into `wheels.lock`: the only code that moves a version."""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from packaging.utils import canonicalize_name

from sparkserve.base.console import say
from sparkserve.base.files import sha256_of, write_atomically
from sparkserve.base.findings import Finding, Refusal, error, has_errors, nearest, refuse
from sparkserve.lock.check import allowed_clashes, check_lock
from sparkserve.lock.indexes import Sources, Wheel
from sparkserve.lock.lockfile import Lock, Pin, parse_lock, read_text, render_lock
from sparkserve.lock.targets import GLIBC_MINOR, TARGETS, Target
from sparkserve.lock.uv import run_uv


@dataclass(frozen=True)
class Change:
    name: str
    old: str | None
    new: str | None

    def __str__(self) -> str:
        if self.old is None:
            return f"added    {self.name} {self.new}"
        if self.new is None:
            return f"removed  {self.name} {self.old}"
        if self.old == self.new:
            return f"rehashed {self.name} {self.new} (same version, other wheels)"
        return f"moved    {self.name} {self.old} -> {self.new}"


def _resolve(wanted: str, target: Target, preferred: Mapping[str, str], sources: Sources) -> dict[str, str]:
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
                *("--no-header", "--no-annotate", "--only-binary=:all:", f"--python-version={target.python}"),
                f"--python-platform={target.machine}-manylinux_2_{GLIBC_MINOR}",
                *([] if sources.settings.indexes else ["--no-index"]),
            ],
            sources.settings,
            code="lock-unresolvable",
            task=f"resolve for {target}",
            fix="Change the input file. The lock was left as it was.",
        )
        lines = output.read_text().splitlines()
    if not lines or not all("==" in line for line in lines):
        fix = "List packages by name. Put a wheel of your own in a folder and pass --find-links FOLDER."
        raise refuse("lock-unpinned", "the input is empty, or names a URL or path instead of a package", fix)
    return {name: version for name, _, version in (line.partition("==") for line in lines)}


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
    wanted = read_text(input_file)
    kept = _kept_pins(old, upgrade, upgrade_all)
    releases: dict[tuple[str, str], list[Target]] = defaultdict(list)
    agreed: dict[str, str] = {}
    for target in TARGETS:
        say(f"Resolving for {target}...")
        preferred = agreed | {pin.name: pin.version for pin in kept if pin.applies_to(target)}
        versions = _resolve(wanted, target, preferred, sources)
        agreed |= versions
        for release in versions.items():
            releases[release].append(target)

    say(f"Choosing wheels for {len(releases)} releases...")
    before = {(pin.name, pin.version): pin for pin in kept}
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda r: _pin(r[0], r[1], releases[r], sources, before.get(r)), releases))
    if findings := [result for result in results if isinstance(result, Finding)]:
        raise Refusal(*dict.fromkeys(findings))
    return [result for result in results if isinstance(result, Pin)]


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
    pins = resolve_pins(input_file, old, sources, upgrade, upgrade_all)
    say("Checking the result...")
    findings = check_lock(Lock(path, tuple(pins)), sources, allowed_clashes(path))
    if not dry_run and not has_errors(findings):
        comment = f"Made from {input_file.name} by `sparkserve lock update`. Do not edit."
        write_atomically(path, render_lock(pins, TARGETS, comment))
    return changes(old.pins if old else (), pins), findings
