"""Compare every installed file of an image or a container with the lock's wheels and the mods.

The build records what the hash-checked wheels left on disk. Files are compared with that record and, for each
wheel that the wheelhouse has, with the wheel itself, which does not rely on anything inside the image.
"""

import base64
import csv
import hashlib
import json
import posixpath
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.base.console import say
from sparkserve.base.files import sha256_of
from sparkserve.base.findings import Finding, error, refuse, warning
from sparkserve.image import docker
from sparkserve.image.fingerprint import lock_digest, project_files
from sparkserve.image.run_script import output_of, script
from sparkserve.image.steps import inventory
from sparkserve.lock.indexes import wheels_in
from sparkserve.lock.lockfile import Pin, load_lock
from sparkserve.lock.targets import target_for
from sparkserve.lock.wheel_contents import info_file, installed_path
from sparkserve.lock.wheelhouse import stored_wheels

_PROJECT = "/opt/sparkserve"
_VENV = "/opt/venv"
_NOT_OURS = (
    "Name an image that our Dockerfile built, or a container of one. `sparkserve lock freeze` takes any."
)
_BYTECODE = re.compile(r"(.*)/__pycache__/([^/]*)\.cpython-\d+(?:\.opt-\d)?\.pyc")
_INSTALLER_REWRITES = re.compile(
    r"[^/]+\.dist-info/(RECORD|INSTALLER|REQUESTED)|.*__pycache__/.*|[^/]+\.data/(scripts|headers)/.*"
)


@dataclass(frozen=True)
class Inventory:
    files: dict[str, str]
    system_packages: dict[str, str]


@dataclass(frozen=True)
class Difference:
    kind: str
    """`added`, `changed` or `lost`."""
    path: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind:<8}{self.path}" + (f"  ({self.detail})" if self.detail else "")


@dataclass(frozen=True)
class Verdict:
    subject: str
    files: int
    wheels: int
    wheels_read: int
    differences: list[Difference]
    findings: list[Finding]


def _parse(lines: Iterable[bytes]) -> Inventory:
    """Read an image's inventory.

    Several inventories may follow one another; the first one's system packages count.
    """
    files, headers = {}, []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            raise EOFError(line.decode(errors="replace")) from None
        if isinstance(row, dict):
            headers.append(row)
        else:
            files[row[0]] = row[1]
    if not headers:
        raise EOFError("it printed nothing")
    if any(header["format"] != inventory.FORMAT for header in headers):
        raise refuse("format-too-new", "a newer sparkserve built this image", "Update sparkserve.")
    return Inventory(files, headers[0]["system_packages"])


def _compare(expected: Mapping[str, str], found: Mapping[str, str]) -> dict[str, str]:
    kinds = {name: "added" for name in found if name not in expected}
    for name, content in expected.items():
        if found.get(name) != content:
            kinds[name] = "changed" if name in found else "lost"
    return kinds


def _wheel_hashes(archive: zipfile.ZipFile, site: str) -> Iterator[tuple[str, str, str]]:
    """Member, installed path and the sha256 that `RECORD` states."""
    stated = {
        row[0]: row[1] for row in csv.reader(info_file(archive, "RECORD").decode().splitlines()) if row[1:]
    }
    for member in archive.namelist():
        if not member.endswith("/") and not _INSTALLER_REWRITES.fullmatch(member):
            digest = base64.urlsafe_b64decode(stated.get(member, "").removeprefix("sha256=") + "====").hex()
            yield member, posixpath.normpath(f"{site}/{installed_path(member)}"), digest


class _WheelComparison:
    """Compares installed files with the locked wheels.

    Where several wheels own a path, any of their copies is right; the build's record knows which won.
    """

    def __init__(self, found: Mapping[str, str], site: str) -> None:
        self._found, self._site = found, site
        self._matched: set[str] = set()
        self._unmatched: set[str] = set()
        self.owners: dict[str, str] = {}

    def add(self, pin: Pin, wheel: Path) -> bool:
        """Compare one wheel's files.

        Returns False if it is not the locked wheel, which is checked only if it disagrees with the image.
        """
        try:
            with zipfile.ZipFile(wheel) as archive:
                rows = list(_wheel_hashes(archive, self._site))
                doubted = [(member, path) for member, path, digest in rows if self._found.get(path) != digest]
                if doubted and sha256_of(wheel) not in pin.hashes:
                    return False
                # Some wheels' RECORD is wrong, so the bytes themselves decide.
                unmatched = {
                    path for member, path in doubted if self._found.get(path) != _hash(archive, member)
                }
        except (zipfile.BadZipFile, zlib.error, ValueError):
            return False
        self._unmatched |= unmatched
        self._matched |= {path for _, path, _ in rows} - unmatched
        self.owners |= dict.fromkeys((path for _, path, _ in rows), str(pin))
        return True

    def kinds(self, recorded: Mapping[str, str], complete: bool) -> dict[str, str]:
        """Say of each differing path whether it is changed or lost.

        With wheels missing, a path that the build recorded so may belong to one of those.
        """
        paths = self._unmatched - self._matched
        doubtful = (path for path in paths if complete or path not in recorded)
        return {path: "changed" if path in self._found else "lost" for path in doubtful}


def _hash(archive: zipfile.ZipFile, member: str) -> str:
    digest = hashlib.sha256()
    with archive.open(member) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _file_differences(kinds: Mapping[str, str], owners: Mapping[str, str]) -> Iterator[Difference]:
    for path, kind in sorted(kinds.items()):
        bytecode = _BYTECODE.fullmatch(path)
        if not bytecode or f"{bytecode[1]}/{bytecode[2]}.py" not in kinds:
            yield Difference(kind, path, owners.get(path, ""))


def _package_differences(recorded: Mapping[str, str], found: Mapping[str, str]) -> Iterator[Difference]:
    for name, kind in sorted(_compare(recorded, found).items()):
        versions = filter(None, (recorded.get(name), found.get(name)))
        yield Difference(kind, f"system package {name}", " -> ".join(versions))


def _staleness(recorded: Inventory, image_lock: Path, lock: Path) -> Iterator[Finding]:
    fix = "Run `sparkserve image build`, or pass --as-built to compare the image with its own lock and mods."
    if lock_digest(image_lock) != lock_digest(lock):
        yield error("image-stale", f"the image was built from another lock than {lock}", fix)
    ours = {name: sha256_of(path) for name, path in project_files().items() if name.startswith("mods/")}
    theirs = {
        path.removeprefix(f"{_PROJECT}/"): digest
        for path, digest in recorded.files.items()
        if path.startswith(f"{_PROJECT}/mods/") and "/__pycache__/" not in path
    }
    if names := sorted(_compare(theirs, ours)):
        yield error("image-stale", f"the project's mods differ from the image's: {', '.join(names)}", fix)


def verify(name: str, lock: Path | None, wheelhouse: Path) -> Verdict:
    """Compare an image or container with what its build recorded.

    With `lock`, the image must also have been built from that lock and from the project's mods.
    """
    subject = docker.find_subject(name)
    image = replace(subject, container=None)
    with output_of(
        image, "cat", "/opt/inventory/engine.jsonl", "/opt/inventory/project.jsonl", fix=_NOT_OURS
    ) as lines:
        recorded = _parse(lines)
    with tempfile.TemporaryDirectory() as scratch:
        with output_of(image, "cat", f"{_PROJECT}/wheels.lock", fix=_NOT_OURS) as text:
            (image_lock := Path(scratch, "wheels.lock")).write_bytes(text.read())
        locked = load_lock(image_lock)
        findings = list(_staleness(recorded, image_lock, lock)) if lock else []

    say(f"Hashing {len(recorded.files):,} files in {name}...")
    with output_of(
        subject, "python3", "-I", "-S", *script(inventory.__file__), _VENV, _PROJECT, fix=_NOT_OURS
    ) as lines:
        found = _parse(lines)

    site = posixpath.dirname(next(path for path in recorded.files if path.endswith("/sparkserve.pth")))
    details = docker.inspect("image", subject.image) or {}
    target = target_for(details["Architecture"], site.split("/")[-2].removeprefix("python"))
    pins, stored, wheels = locked.pins_for(target), wheels_in(wheelhouse), _WheelComparison(found.files, site)
    read = sum(any(wheels.add(pin, wheel) for wheel in stored_wheels(pin, target, stored)) for pin in pins)
    if read < len(pins):
        message = (
            f"{wheelhouse} lacks {len(pins) - read} of the {len(pins)} wheels; the build's record stood in"
        )
        findings.append(warning("wheels-absent", message, "`sparkserve lock fetch` gets them."))

    kinds = wheels.kinds(recorded.files, read == len(pins)) | _compare(recorded.files, found.files)
    differences = [
        *_file_differences(kinds, wheels.owners),
        *_package_differences(recorded.system_packages, found.system_packages),
    ]
    if differences:
        fix = f"Start a fresh container to drop the changes, or keep them: `sparkserve lock freeze {name}`."
        findings.append(error("image-changed", f"{name} differs in {len(differences):,} places", fix))
    return Verdict(name, len(found.files), len(pins), read, differences, findings)
