"""Find, before anything is built, every way in which a lock would not give one working set of files."""

import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, canonicalize_version

from sparkserve.base.files import sha256_of
from sparkserve.base.findings import Finding, error, refuse, warning
from sparkserve.base.paths import project_root
from sparkserve.lock.indexes import SourceError, Sources, Wheel
from sparkserve.lock.lockfile import Lock, Pin, read_text
from sparkserve.lock.targets import Target
from sparkserve.lock.wheel_contents import Contents, read_contents, remembered

CLASHES_NAME = "wheels.clashes.toml"

# The packages whose names start with one of a family's prefixes are parts of one build.
_FAMILIES = (("flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache"), ("nvidia-cutlass-dsl",))
_PATHS_SHOWN = 5

Wheels = Mapping[Pin, Contents]


def allowed_clashes(lock: Path) -> set[str]:
    """Return the allowed clashes, from the list beside the lock or else the project's."""
    beside = lock.with_name(CLASHES_NAME)
    path = beside if beside.exists() else project_root() / CLASHES_NAME
    fix = 'Write format = 1, then for each path [[clash]] with path = "..." and reason = "...".'
    try:
        listed = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as problem:
        raise refuse("clashes-syntax", f"{path} is not TOML: {problem}", fix) from None
    entries = listed.pop("clash", [])
    if listed != {"format": 1} or not isinstance(entries, list):
        raise refuse("clashes-syntax", f"{path} must hold format = 1 and [[clash]] tables only", fix)
    for number, entry in enumerate(entries, 1):
        complete = isinstance(entry, dict) and entry.keys() == {"path", "reason"}
        if not complete or not all(isinstance(text, str) and text.strip() for text in entry.values()):
            raise refuse("clashes-syntax", f"clash {number} of {path} needs just a path and a reason", fix)
    return {entry["path"].strip() for entry in entries}


def _locked(pin: Pin, wheels: Sequence[Wheel], targets: Sequence[Target]) -> dict[str, Wheel]:
    """Return, by name, the wheels with one of the pin's hashes.

    Where an index states no hash, the name must do.
    """
    useful = {name for target in targets for name in target.fitting(wheel.name for wheel in wheels)}
    found: dict[str, Wheel] = {}
    for wheel in wheels:
        if wheel.name in useful and wheel.name not in found:
            digest = sha256_of(wheel.location) if isinstance(wheel.location, Path) else wheel.sha256
            if digest is None or digest in pin.hashes or not pin.hashes:
                found[wheel.name] = replace(wheel, sha256=digest)
    return found


def _read_pin(pin: Pin, targets: Sequence[Target], sources: Sources) -> dict[Target, Contents | Finding]:
    known = {contents.wheel_name: contents for contents in filter(None, map(remembered, pin.hashes))}
    wheels: dict[str, Wheel] = {}
    problems: list[str] = []
    if not all(target.fitting(known) for target in targets):
        listed, problems = sources.find(pin.name, pin.version)
        wheels = _locked(pin, listed, targets)

    def read(target: Target) -> Contents | Finding:
        if names := target.fitting({*known, *wheels}):
            if names[0] not in known:
                known[names[0]] = read_contents(wheels[names[0]], sources)
            return known[names[0]]
        if problems:
            raise SourceError(problems[0])
        fix = "Pin a version that has one, add that wheel's hash, or name its folder with --find-links."
        return error("lock-no-wheel", f"{pin} has no wheel with a locked hash in {sources.describe()}", fix)

    results: dict[Target, Contents | Finding] = {}
    for target in targets:
        try:
            results[target] = read(target)
        except SourceError as problem:
            results[target] = error(
                "index-unreadable", str(problem), "Check the network and `pip config list`."
            )
    return results


def _repeats(pins: Sequence[Pin]) -> Iterator[Finding]:
    first: dict[str, Pin] = {}
    for pin in pins:
        if first.setdefault(pin.name, pin) is not pin:
            message = f"{pin.name} is listed twice ({first[pin.name].version} and {pin.version})"
            yield error(
                "lock-duplicate", message, "Remove one entry, or give them markers that exclude each other."
            )


def _families(pins: Sequence[Pin]) -> Iterator[Finding]:
    for prefixes in _FAMILIES:
        members = [pin for pin in pins if pin.name.startswith(prefixes)]
        if len({canonicalize_version(pin.version.partition("+")[0]) for pin in members}) > 1:
            message = f"parts of one build are out of step: {', '.join(map(str, members))}"
            yield error(
                "lock-family", message, "Pin them all to one version, or leave out the optional parts."
            )


def _python_fits(wheels: Wheels, target: Target) -> Iterator[Finding]:
    for pin, contents in wheels.items():
        try:
            allowed = SpecifierSet(contents.requires_python)
        except InvalidSpecifier:
            message = f"{pin} has the unreadable Requires-Python {contents.requires_python!r}"
            yield warning("wheel-metadata", message, "Check by hand that it runs on this Python.")
            continue
        # A target is any patch release of its Python.
        if not allowed.contains(f"{target.python}.0") and not allowed.contains(f"{target.python}.99"):
            yield error(
                "lock-unmet", f"{pin} requires Python {allowed}", "Pin a version that supports this Python."
            )


def _requirements(pins: Sequence[Pin], wheels: Wheels, target: Target) -> Iterator[Finding]:
    by_name = {pin.name: pin for pin in pins}
    waiting = [(pin, extra) for pin in pins for extra in ("", *sorted(pin.extras))]
    seen = set(waiting)
    for pin, extra in waiting:
        for line in wheels[pin].requires if pin in wheels else ():
            try:
                needed = Requirement(line)
            except InvalidRequirement:
                message = f"{pin} has the unreadable requirement {line[:100]!r}"
                yield error("wheel-metadata", message, "pip refuses such a wheel; pin another version.")
                continue
            if needed.marker and not needed.marker.evaluate(target.environment() | {"extra": extra}):
                continue
            found = by_name.get(canonicalize_name(needed.name))
            if found is None or not needed.specifier.contains(found.version, prereleases=True):
                has = f"has {found.version}" if found else "lacks it"
                message = f"{pin} requires {needed.name}{needed.specifier}, and the lock {has}"
                yield error(
                    "lock-unmet", message, "Resolve it again: `sparkserve lock update` does that for ours."
                )
                continue
            more = {(found, name) for name in needed.extras} - seen
            seen |= more
            waiting += more


def _clashes(wheels: Wheels, allowed: Collection[str]) -> Iterator[Finding]:
    owners: dict[str, list[Pin]] = defaultdict(list)
    for pin, contents in wheels.items():
        for path in contents.files:
            owners[path].append(pin)
    disputed: dict[str, list[str]] = defaultdict(list)
    for path, pins in owners.items():
        if len(pins) > 1 and path not in allowed and len({wheels[pin].files[path] for pin in pins}) > 1:
            disputed[" and ".join(map(str, pins))].append(path)
    for rivals, paths in disputed.items():
        shown = ", ".join(sorted(paths)[:_PATHS_SHOWN]) + (", ..." if len(paths) > _PATHS_SHOWN else "")
        count = "1 path" if len(paths) == 1 else f"{len(paths)} paths"
        yield error(
            "lock-clash",
            f"{rivals} install different bytes at {count}, so the order of installation decides: {shown}",
            f"Drop one or pin other versions. List a harmless path, with the reason, in {CLASHES_NAME}.",
        )


def check_lock(lock: Lock, sources: Sources, allowed: Collection[str]) -> list[Finding]:
    """Check that the lock installs cleanly on each target.

    A finding that holds for only some of the lock's targets names them.
    """
    pins = {target: lock.pins_for(target) for target in lock.targets}

    def read(pin: Pin) -> dict[Target, Contents | Finding]:
        return _read_pin(pin, [target for target in lock.targets if pin.applies_to(target)], sources)

    with ThreadPoolExecutor(12) as pool:
        results = dict(zip(lock.pins, pool.map(read, lock.pins), strict=True))

    affected: dict[Finding, dict[Target, None]] = defaultdict(dict)
    for target in lock.targets:
        outcomes = {pin: results[pin][target] for pin in pins[target]}
        wheels = {pin: outcome for pin, outcome in outcomes.items() if isinstance(outcome, Contents)}
        for finding in (
            *(outcome for outcome in outcomes.values() if isinstance(outcome, Finding)),
            *_repeats(pins[target]),
            *_families(pins[target]),
            *_python_fits(wheels, target),
            *_requirements(pins[target], wheels, target),
            *_clashes(wheels, allowed),
        ):
            affected[finding][target] = None
    return [
        finding
        if len(targets) == len(lock.targets)
        else replace(finding, message=f"for {', '.join(map(str, targets))}: {finding.message}")
        for finding, targets in affected.items()
    ]
