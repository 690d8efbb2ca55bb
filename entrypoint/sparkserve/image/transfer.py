"""Carry an image or a wheelhouse to another machine.

The archive is an uncompressed zip file: `image.tar` (from `docker save`) or `wheels/*.whl`, and
`sparkserve.json` with the sha256 of each. Nothing is loaded or stored before every hash has been checked.
"""

import hashlib
import json
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from sparkserve.base.console import Advance, byte_progress
from sparkserve.base.files import exclusive, replacing, require_space, sha256_of
from sparkserve.base.findings import Refusal, error, refuse
from sparkserve.image import docker, tags

FORMAT = 1

_MANIFEST = "sparkserve.json"
_IMAGE = "image.tar"
_WHEEL = re.compile(r"wheels/\w[\w.+!-]*\.whl")
_MAX_MANIFEST_BYTES = 2**20
_AGAIN = "Copy the archive again, or make a new one with `sparkserve image export`."


@dataclass(frozen=True)
class Imported:
    images: list[str]
    wheels: list[str]


def _copy(source: IO[bytes], destination: IO[bytes] | None, advance: Advance) -> str:
    digest = hashlib.sha256()
    while block := source.read(2**20):
        digest.update(block)
        if destination:
            destination.write(block)
        advance(len(block))
    return digest.hexdigest()


class _Writer:
    def __init__(self, archive: zipfile.ZipFile, advance: Advance) -> None:
        self._archive, self._advance = archive, advance
        self.hashes: dict[str, str] = {}

    def add(self, name: str, source: IO[bytes]) -> None:
        with self._archive.open(name, "w", force_zip64=True) as member:
            self.hashes[name] = _copy(source, member, self._advance)


@contextmanager
def _new_archive(path: Path, size: int, images: Sequence[str] = ()) -> Iterator[_Writer]:
    if path.exists():
        raise refuse("output-exists", f"{path} already exists", "Name a new file, or remove that one.")
    if not path.parent.is_dir():
        raise refuse("folder-missing", f"{path.parent} is not a folder", "Make it, or name another place.")
    require_space(path.parent, size, "the archive", "Free some space, or write it to a larger disk.")
    with (
        replacing(path) as scratch,
        zipfile.ZipFile(scratch, "w") as archive,
        byte_progress(f"Writing {path}", size) as advance,
    ):
        yield (writer := _Writer(archive, advance))
        manifest = {"format": FORMAT, "images": list(images), "sha256": writer.hashes}
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=2))


def export_wheels(wheels: Sequence[Path], path: Path) -> None:
    with _new_archive(path, sum(wheel.stat().st_size for wheel in wheels)) as writer:
        for wheel in wheels:
            with wheel.open("rb") as file:
                writer.add(f"wheels/{wheel.name}", file)


def export_image(image: str, path: Path) -> list[str]:
    """Save the image to a file, and return the tags saved.

    The engine's costs no space, and spares the other machine a long rebuild.
    """
    details = tags.require_image(image)
    names = [tags.lasting_name(image) or image]
    engine = docker.labels(details).get(tags.ENGINE_LABEL)
    names += [engine] if engine and docker.inspect("image", engine) else []
    with (
        _new_archive(path, details["Size"], names) as writer,
        docker.start("save", *names, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as save,
    ):
        assert save.stdout
        writer.add(_IMAGE, save.stdout)
        errors = save.communicate()[1]
        if save.returncode:
            raise docker.failure("save", errors.decode(errors="replace"))
    return names


def _read_manifest(archive: zipfile.ZipFile) -> tuple[list[str], dict[str, str]]:
    with archive.open(_MANIFEST) as file:
        manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
    if manifest["format"] != FORMAT:
        message = f"{archive.filename} has format {manifest['format']}, and this sparkserve reads {FORMAT}"
        raise refuse("format-too-new", message, "Update sparkserve.")
    hashes = dict(manifest["sha256"])
    for name in hashes:
        if name != _IMAGE and not _WHEEL.fullmatch(name):
            raise ValueError(f"it lists {name[:100]!r}")
        if archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")
    return list(map(str, manifest["images"])), hashes


def _require_intact(archive: zipfile.ZipFile, hashes: dict[str, str]) -> None:
    def intact(name: str, advance: Advance) -> bool:
        with suppress(zipfile.BadZipFile, EOFError), archive.open(name) as member:
            return _copy(member, None, advance) == hashes[name]
        return False

    with byte_progress("Checking", sum(archive.getinfo(name).file_size for name in hashes)) as advance:
        damaged = [name for name in hashes if not intact(name, advance)]
    if damaged:
        message = f"{archive.filename} is damaged, so nothing was imported: {', '.join(damaged)}"
        raise refuse("archive-damaged", message, _AGAIN)


def _load_image(archive: zipfile.ZipFile) -> None:
    with (
        tempfile.TemporaryFile() as said,
        archive.open(_IMAGE) as member,
        byte_progress("Loading the image", archive.getinfo(_IMAGE).file_size) as advance,
    ):
        # If the pipe breaks, Docker has stopped, and what it said is the cause.
        with (
            suppress(BrokenPipeError),
            docker.start("load", stdin=subprocess.PIPE, stdout=said, stderr=said) as load,
        ):
            _copy(member, load.stdin, advance)
        if load.wait():
            said.seek(0)
            raise docker.failure("load", said.read().decode(errors="replace"))


def _store_wheels(archive: zipfile.ZipFile, hashes: dict[str, str], folder: Path) -> None:
    with exclusive(folder / ".lock", "filling the wheelhouse"):
        paths = {name: folder / name.removeprefix("wheels/") for name in hashes}
        rivals = [path for name, path in paths.items() if path.exists() and sha256_of(path) != hashes[name]]
        if rivals:
            fix = "Move that file away, or import into another folder with --wheelhouse."
            raise Refusal(*(error("wheel-exists", f"{path} exists with other bytes", fix) for path in rivals))
        new = [name for name, path in paths.items() if not path.exists()]
        size = sum(archive.getinfo(name).file_size for name in new)
        require_space(folder, size, "storing the wheels")
        with byte_progress(f"Storing {len(new)} wheels", size) as advance:
            for name in new:
                with (
                    replacing(paths[name]) as scratch,
                    scratch.open("wb") as file,
                    archive.open(name) as member,
                ):
                    _copy(member, file, advance)


def import_archive(path: Path, wheelhouse: Path) -> Imported:
    if not path.is_file():
        raise refuse("file-missing", f"{path} is not a file", "Check the path.")
    try:
        archive = zipfile.ZipFile(path)
        images, hashes = _read_manifest(archive)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, RecursionError) as problem:
        message = f"{path} is cut short, or is not an archive of `sparkserve image export`: {problem}"
        raise refuse("archive-damaged", message, _AGAIN) from None
    with archive:
        _require_intact(archive, hashes)
        if hashes.pop(_IMAGE, None):
            _load_image(archive)
        if hashes:
            _store_wheels(archive, hashes, wheelhouse)
    return Imported(images, [name.removeprefix("wheels/") for name in hashes])
