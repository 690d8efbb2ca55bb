"""Turn an interpreter's installed packages back into wheels. It runs inside the container being rescued.

It uses the standard library only and writes nothing there. Its output is JSON lines; one with the key
`bytes` is followed by that much of the current wheel.
"""

from __future__ import annotations

import base64
import configparser
import csv
import hashlib
import io
import json
import os
import platform
import re
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from typing import Any

EXTRAS = "frozen-extras"

_WRITTEN_BY_INSTALLER = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")
_WRITTEN_BY_OUR_BUILD = re.compile(r"sparkserve\.pth|sparkserve_mods-[^/]*\.dist-info|_virtualenv\.(py|pth)")
_PYTHON_SHEBANG = re.compile(rb"\A#![^\n ]*/python[\d.]*(?=\r?\n)")


@dataclass
class Package:
    name: str
    version: str
    site: str
    info: str
    recorded: dict[str, str]
    """Each file's absolute path, with its hash as `RECORD` writes it."""


def _send(**message: object) -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")


def _left_out(what: str, why: str) -> None:
    _send(left_out=what, why=why)


class _Stream(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        _send(bytes=len(data))
        return sys.stdout.buffer.write(data)


def _record_hash(digest: Any) -> str:
    return "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")


class _Wheel:
    """Writes one wheel. Times are fixed and members sorted, so the same files always give the same wheel."""

    def __init__(self, name: str, version: str, info: str) -> None:
        _send(wheel=name, version=version)
        self._info, self._rows = info, io.StringIO()
        self._stream = io.BufferedWriter(_Stream(), 2**20)
        self._zip = zipfile.ZipFile(self._stream, "w")

    def add(self, member: str, file: Any, size: int, executable: bool = False) -> str:
        entry, digest = zipfile.ZipInfo(member), hashlib.sha256()
        entry.external_attr = (0o100755 if executable else 0o100644) << 16
        entry.compress_type, entry.file_size = zipfile.ZIP_DEFLATED, size
        entry._compresslevel = 1  # type: ignore[attr-defined]  # public only from Python 3.13
        with self._zip.open(entry, "w") as output:
            for block in iter(lambda: file.read(2**20), b""):
                digest.update(block)
                output.write(block)
        csv.writer(self._rows).writerow([member, _record_hash(digest), size])
        return _record_hash(digest)

    def add_bytes(self, member: str, data: bytes, executable: bool = False) -> None:
        self.add(member, io.BytesIO(data), len(data), executable)

    def add_file(self, member: str, path: str) -> str:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            return self.add(member, file, status.st_size, bool(status.st_mode & 0o111))

    def close(self) -> None:
        self.add_bytes(f"{self._info}/RECORD", f"{self._rows.getvalue()}{self._info}/RECORD,,\r\n".encode())
        self._zip.close()
        self._stream.flush()


def _read_package(site: str, info: str) -> Package:
    with open(os.path.join(site, info, "METADATA"), "rb") as file:
        metadata = BytesHeaderParser().parse(file)
    with open(os.path.join(site, info, "RECORD"), newline="", encoding="utf-8") as record:
        rows = [row for row in csv.reader(record) if len(row) > 1]
    recorded = {os.path.normpath(os.path.join(site, row[0])): row[1] for row in rows}
    name = re.sub(r"[-_.]+", "-", metadata["Name"]).lower()
    return Package(name, metadata["Version"].strip(), site, info, recorded)


def _packages(sites: list[str], main_sites: set[str]) -> list[Package]:
    packages: dict[str, Package] = {}
    for site in sites:
        for entry in sorted(os.listdir(site)):
            path = os.path.join(site, entry)
            if _WRITTEN_BY_OUR_BUILD.fullmatch(entry):
                continue
            if entry.endswith(".egg-link") or re.fullmatch(r"__editable__.*\.pth", entry):
                _left_out(f"the source folder behind {path}", "an editable install keeps its code elsewhere")
            elif entry.endswith(".egg-info") and site not in main_sites:
                _left_out(path, "it has no RECORD")
            elif entry.endswith(".dist-info"):
                if not all(
                    os.path.isfile(os.path.join(path, name)) for name in ("METADATA", "RECORD", "WHEEL")
                ):
                    _left_out(path, "it lacks METADATA, RECORD or WHEEL")
                    continue
                package = _read_package(site, entry)
                if packages.setdefault(package.name, package) is not package:
                    _left_out(path, f"{package.name} {packages[package.name].version} is found first")
    return list(packages.values())


def _generated_scripts(package: Package) -> set[str]:
    points = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    points.optionxform = str  # type: ignore[assignment, method-assign]
    points.read(os.path.join(package.site, package.info, "entry_points.txt"), encoding="utf-8")
    names = {
        name for group in ("console_scripts", "gui_scripts") if group in points for name in points[group]
    }
    return names | {f"pip3.{sys.version_info.minor}"} if package.name == "pip" else names


def _add_outside_file(wheel: _Wheel, package: Package, path: str, generated: set[str]) -> str:
    """Add a file that lies under the prefix but not under site-packages."""
    name = re.sub(r"^(\.\./)+", "", os.path.relpath(path, package.site))
    data = package.info[: -len("dist-info")] + "data"
    if not name.startswith("bin/"):
        return wheel.add_file(f"{data}/data/{name}", path)
    with open(path, "rb") as file:
        content = file.read()
    found = _record_hash(hashlib.sha256(content))
    if name[4:] not in generated:
        wheel.add_bytes(
            f"{data}/scripts/{name[4:]}", _PYTHON_SHEBANG.sub(b"#!python", content), executable=True
        )
    elif package.recorded[path] not in ("", found):
        _left_out(f"the changes to {path}", "the installer writes that script anew")
    return found


def _repack(package: Package, packages: list[Package]) -> None:
    """Pack one installed package as a wheel.

    The bytes on disk go in, so both owners of a disputed path carry the copy that won.
    """
    wheel, generated = _Wheel(package.name, package.version, package.info), _generated_scripts(package)
    for path, stated in sorted(package.recorded.items()):
        member = os.path.relpath(path, package.site)
        if "/__pycache__/" in path or member in [f"{package.info}/{name}" for name in _WRITTEN_BY_INSTALLER]:
            continue
        if not os.path.isfile(path):
            _send(kind="lost", path=path, detail=package.name)
            continue
        outside = member.startswith("../")
        found = (
            _add_outside_file(wheel, package, path, generated) if outside else wheel.add_file(member, path)
        )
        if stated.startswith("sha256=") and stated.rstrip("=") != found:
            winner = next((other.name for other in packages if other.recorded.get(path) == found), None)
            detail = f"{package.name}; the copy of {winner} won" if winner else package.name
            _send(kind="changed", path=path, detail=detail)
    wheel.close()


def _unowned(site: str, owned: set[str]) -> Iterator[str]:
    for folder, subfolders, files in os.walk(site):
        skipped = [
            name
            for name in subfolders + files
            if name == "__pycache__"
            or (folder == site and (name.endswith(".dist-info") or _WRITTEN_BY_OUR_BUILD.fullmatch(name)))
        ]
        subfolders[:] = sorted(set(subfolders) - set(skipped))
        for name in subfolders + sorted(set(files) - set(skipped)):
            path = os.path.join(folder, name)
            if os.path.isfile(path):
                if path not in owned:
                    yield path
            elif os.path.islink(path):
                _left_out(path, "a wheel cannot hold a link to a folder, or a broken one")


def _pack_extras(sites: set[str], packages: list[Package]) -> None:
    """Pack the files that no RECORD lists, which patches often add."""
    owned = {path for package in packages for path in package.recorded}
    files = {os.path.relpath(path, site): path for site in sorted(sites) for path in _unowned(site, owned)}
    if not files:
        return
    # Freezing an image that was itself built from a frozen lock finds the earlier extras installed.
    name = EXTRAS
    while any(package.name == name for package in packages):
        name += "-more"
    info = f"{name.replace('-', '_')}-0.dist-info"
    wheel = _Wheel(name, "0", info)
    for member, path in sorted(files.items()):
        wheel.add_file(member, path)
        _send(kind="added", path=path, detail=f"now in {name}")
    wheel.add_bytes(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n".encode())
    wheel.add_bytes(f"{info}/WHEEL", b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.close()


def main() -> None:
    _send(machine=platform.machine(), python=".".join(platform.python_version_tuple()[:2]))
    folders = dict.fromkeys(os.path.realpath(folder) for folder in sys.path if os.path.isdir(folder))
    sites = [folder for folder in folders if folder.endswith(("site-packages", "dist-packages"))]
    main_sites = {os.path.realpath(sysconfig.get_path(name)) for name in ("purelib", "platlib")} & set(sites)
    packages = _packages(sites, main_sites)
    for package in packages:
        _repack(package, packages)
    _pack_extras(main_sites, packages)
    _send(done=True)


if __name__ == "__main__":
    main()
