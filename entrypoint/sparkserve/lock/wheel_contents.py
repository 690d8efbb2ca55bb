"""What a wheel requires and installs, read from the end of the zip file instead of a whole download."""

import io
import json
import re
import tempfile
import zipfile
import zlib
from dataclasses import asdict, dataclass
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import IO, Any

import requests

from sparkserve.base.console import say
from sparkserve.base.files import write_atomically
from sparkserve.base.paths import cache_root
from sparkserve.lock.indexes import SourceError, Sources, Wheel

MAX_METADATA_BYTES = 16 * 2**20

_WINDOW = 2**18
_SCHEMES = {"purelib": "", "platlib": "", "scripts": "../../../bin/", "data": "../../../"}


@dataclass(frozen=True)
class Contents:
    wheel_name: str
    requires: list[str]
    requires_python: str
    files: dict[str, str]
    """Each path under site-packages, with the zip's own checksum and size. `RECORD` can be wrong."""


def installed_path(member: str) -> str:
    data = re.fullmatch(r"[^/]+\.data/(purelib|platlib|scripts|data)/(.+)", member)
    return _SCHEMES[data[1]] + data[2] if data else member


def info_file(archive: zipfile.ZipFile, name: str) -> bytes:
    """A file of the wheel's own `.dist-info` folder."""
    found = [m for m in archive.infolist() if re.fullmatch(rf"[^/]+\.dist-info/{name}", m.filename)]
    if len(found) != 1 or found[0].file_size > MAX_METADATA_BYTES:
        raise zipfile.BadZipFile(f"it lacks a single {name} of at most {MAX_METADATA_BYTES // 2**20} MiB")
    return archive.read(found[0])


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int, sources: Sources) -> None:
        self._url, self._size, self._sources = url, size, sources
        self._position, self._start, self._held = 0, 0, b""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        first = self._position
        end = self._size if size < 0 else min(self._size, first + size)
        if first < end and not (self._start <= first and end <= self._start + len(self._held)):
            stop = min(self._size, max(end, first + _WINDOW))
            self._start = max(0, min(first, stop - _WINDOW))
            with self._sources.get(self._url, _range(self._start, stop)) as response:
                if response.status_code != 206:
                    raise SourceError(f"the index answered HTTP {response.status_code} for a part of it")
                self._held = response.content
        self._position = max(first, end)
        return self._held[first - self._start : end - self._start]


def _range(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def _open(wheel: Wheel, sources: Sources) -> IO[bytes] | Any:
    if isinstance(wheel.location, Path):
        return wheel.location.open("rb")
    with sources.get(wheel.location, _range(0, 1)) as response:
        if total := re.fullmatch(r"bytes 0-0/(\d+)", response.headers.get("content-range", "")):
            _ = response.content  # reading the byte keeps the connection open
            return _RemoteFile(wheel.location, int(total[1]), sources)
        if response.status_code != 200:
            raise SourceError(f"the index answered HTTP {response.status_code}")
        say(f"The index does not serve parts of files, so all of {wheel.name} is read.")
        whole = tempfile.TemporaryFile()  # noqa: SIM115  the caller closes it
        whole.writelines(response.iter_content(_WINDOW))
        return whole


def _cache_file(sha256: str) -> Path:
    return cache_root() / "wheel-contents" / "1" / f"{sha256}.json"


def remembered(sha256: str) -> Contents | None:
    try:
        return Contents(**json.loads(_cache_file(sha256).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def read_contents(wheel: Wheel, sources: Sources) -> Contents:
    try:
        with _open(wheel, sources) as file, zipfile.ZipFile(file) as archive:
            metadata = BytesHeaderParser().parsebytes(info_file(archive, "METADATA"))
            members = [member for member in archive.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, zlib.error, requests.RequestException, SourceError) as problem:
        cause = "the connection broke" if isinstance(problem, requests.RequestException) else problem
        raise SourceError(f"cannot read {wheel.name}: {cause}") from None
    contents = Contents(
        wheel.name,
        [str(line) for line in metadata.get_all("Requires-Dist", [])],
        str(metadata.get("Requires-Python", "")),
        {installed_path(member.filename): f"{member.CRC:08x}:{member.file_size}" for member in members},
    )
    if wheel.sha256 and re.fullmatch(r"[0-9a-f]{64}", wheel.sha256):
        _cache_file(wheel.sha256).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_cache_file(wheel.sha256), json.dumps(asdict(contents)))
    return contents
