"""Read and write a lock: a requirements file in which every entry has one version and its hashes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.markers import InvalidMarker, Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sparkserve.base import files
from sparkserve.base.findings import Finding, Refusal, error, has_errors, refuse, warning
from sparkserve.lock.targets import TARGETS, Target

MAX_LOCK_BYTES = 8 * 2**20
MAX_REQUIREMENT_CHARACTERS = 1000
FROZEN_TAG = "1frozen"
"""How the build tag of a repacked wheel starts."""

_MOST_FINDINGS = 1000
_COMMENT = re.compile(r"(^|\s)#.*")
_HASH_OPTION = re.compile(r"""(?<!\S)--hash[=\s]\s*["']?([^\s"']*)["']?""")
_SHA256 = re.compile(r"sha256:([0-9a-fA-F]{64})")
_WHEEL_NOTE = re.compile(r"\s*#\s*([\w.+!-]+\.whl)\s*")
_TARGETS_NOTE = re.compile(r"#\s*targets:(.*)")
_HARMLESS_OPTIONS = ("--require-hashes", "--only-binary", "--prefer-binary", "--pre")
_SOURCE_OPTIONS = (
    "-i",
    "--index-url",
    "--extra-index-url",
    "-f",
    "--find-links",
    "--no-index",
    "--trusted-host",
)


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    hashes: tuple[str, ...]
    marker: str = ""
    wheel_names: tuple[str, ...] = ()
    """From the comments under the entry. They only make messages exact; the hashes decide."""
    extras: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"

    def applies_to(self, target: Target) -> bool:
        return not self.marker or Marker(self.marker).evaluate(target.environment())


@dataclass(frozen=True)
class Lock:
    path: Path
    pins: tuple[Pin, ...]
    targets: tuple[Target, ...] = TARGETS

    def pins_for(self, target: Target) -> list[Pin]:
        return [pin for pin in self.pins if pin.applies_to(target)]


def read_text(path: Path) -> str:
    """Read a lock or its input, in UTF-8 or, as PowerShell saves it, UTF-16."""
    try:
        return files.read_text(path, limit=MAX_LOCK_BYTES)
    except Refusal as refusal:
        [finding] = refusal.findings
        # The lock's commands have codes of their own for these two.
        codes = {"unreadable-file": "file-missing", "bad-encoding": "file-not-text"}
        raise Refusal(replace(finding, code=codes.get(finding.code, finding.code))) from None


def _entries(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each entry's first line number, its joined lines, and the wheel names noted under it."""
    entries: list[tuple[int, list[str], list[str]]] = []
    continued = False
    for number, line in enumerate(text.splitlines(), 1):
        if entries and (note := _WHEEL_NOTE.fullmatch(line)):
            entries[-1][2].append(note[1])
        content = _COMMENT.sub("", line).strip()
        if content:
            if not continued:
                entries.append((number, [], []))
            entries[-1][1].append(content.removesuffix("\\"))
        continued = content.endswith("\\")
    for number, parts, wheel_names in entries:
        yield number, " ".join(parts).strip(), wheel_names


def _option_findings(entry: str, where: str) -> list[Finding]:
    option = re.split(r"[=\s]", entry, maxsplit=1)[0][:40]
    if option in _HARMLESS_OPTIONS:
        return []
    if option in _SOURCE_OPTIONS:
        fix = "Put it in your pip settings (`pip config set`); wheels are looked for where those say."
        return [warning("lock-option", f"{option} is ignored ({where})", fix)]
    fix = "Write each package as name==version followed by its --hash options, with lines joined by \\."
    return [error("lock-syntax", f"a lock cannot hold a line that starts with {option} ({where})", fix)]


def _parse_pin(entry: str, wheel_names: list[str], where: str) -> tuple[Pin | None, list[Finding]]:
    text = _HASH_OPTION.sub("", entry).strip()
    # A URL may hold a password, so messages show no more than the name.
    shown = re.split(r"@|://", text, maxsplit=1)[0].strip()[:80]
    try:
        if len(text) > MAX_REQUIREMENT_CHARACTERS or text.count("(") > 50:
            raise InvalidRequirement(text)
        requirement = Requirement(text)
        for specifier in requirement.specifier:
            Version(specifier.version.removesuffix(".*"))  # `===` takes any text
        for target in TARGETS if requirement.marker else ():
            Marker(str(requirement.marker)).evaluate(target.environment())  # as a `Pin` will
    except (InvalidRequirement, InvalidMarker, InvalidVersion, UndefinedComparison, UndefinedEnvironmentName):
        message = f"{shown!r} is not a requirement ({where})"
        return None, [error("lock-syntax", message, "Write name==version --hash=sha256:HEX.")]

    findings = []
    name = canonicalize_name(requirement.name)
    exact = [s.version for s in requirement.specifier if s.operator in ("==", "===") and "*" not in s.version]
    if len(exact) != 1:
        message = f"{shown} is not pinned to one version ({where})"
        findings.append(
            error("lock-unpinned", message, f"Write {name}==VERSION, or run `sparkserve lock update`.")
        )
    matches = [_SHA256.fullmatch(value) for value in _HASH_OPTION.findall(entry)]
    if not matches or not all(matches):
        problem = "a hash that is not sha256: and 64 hex digits" if matches else "no hash"
        fix = "Add --hash=sha256:HEX for each wheel (`pip hash WHEEL`), or run `sparkserve lock update`."
        findings.append(error("lock-unhashed", f"{name} has {problem} ({where})", fix))
    if len(exact) != 1:
        return None, findings
    hashes = tuple(match[1].lower() for match in matches if match)
    marker = str(requirement.marker or "")
    return Pin(name, exact[0], hashes, marker, tuple(wheel_names), frozenset(requirement.extras)), findings


def _declared_targets(text: str, path: Path) -> tuple[Target, ...]:
    note = next(filter(None, map(_TARGETS_NOTE.match, text.splitlines())), None)
    if note is None:
        return TARGETS
    known = {str(target): target for target in TARGETS}
    names = note[1].split()
    if not names or not set(names) <= set(known):
        message = f"the '# targets:' line of {path} has {note[1].strip()[:80]!r}"
        raise refuse("lock-syntax", message, f"Name some of: {' '.join(known)}.")
    return tuple(known[name] for name in dict.fromkeys(names))


def parse_lock(path: Path) -> tuple[Lock, list[Finding]]:
    """Every entry that has a version, and what is wrong with the file's form."""
    text = read_text(path)
    pins: list[Pin] = []
    findings: list[Finding] = []
    for number, entry, wheel_names in _entries(text):
        where = f"{path.name}, line {number}"
        if entry.startswith("-"):
            findings += _option_findings(entry, where)
        elif entry:
            pin, problems = _parse_pin(entry, wheel_names, where)
            findings += problems
            pins += [pin] if pin else []
        if len(findings) > _MOST_FINDINGS:
            message = f"{path.name} has too many problems to be read beyond line {number}"
            findings.append(error("too-many-findings", message, "Check that this is the right file."))
            break
    if not pins and not has_errors(findings):
        findings.append(error("lock-empty", f"{path} lists no package", "Run `sparkserve lock update`."))
    return Lock(path, tuple(pins), _declared_targets(text, path)), findings


def load_lock(path: Path) -> Lock:
    lock, findings = parse_lock(path)
    if has_errors(findings):
        raise Refusal(*findings)
    return lock


def render_lock(pins: Iterable[Pin], targets: Iterable[Target], comment: str) -> str:
    lines = [f"# {line}" for line in comment.splitlines()]
    lines.append(f"# targets: {' '.join(map(str, targets))}")
    for pin in sorted(pins, key=lambda pin: (pin.name, pin.marker)):
        head = f"{pin} ; {pin.marker}" if pin.marker else str(pin)
        lines.append(" \\\n".join([head, *(f"    --hash=sha256:{digest}" for digest in pin.hashes)]))
        lines += [f"    # {name}" for name in pin.wheel_names]
    return "\n".join(lines) + "\n"
