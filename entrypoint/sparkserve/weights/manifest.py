"""The files of one commit, with the sizes and hashes that the Hub gives them."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from sparkserve.base.console import Advance
from sparkserve.weights.files import matches, redundant_patterns
from sparkserve.weights.pagecache import release_file

DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_SHA256_LENGTH = 64
_BLOCK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class FileEntry:
    path: str
    size: int
    digest: str | None
    """SHA-256 for a large file, Git's blob SHA-1 for a small one; also the name of its blob in the cache.

    None only for a plain file that another tool left in the cache.
    """

    def __post_init__(self) -> None:
        if "\0" in self.path or {"", ".", ".."} & set(self.path.split("/")):
            raise ValueError(f"{self.path[:200]!r} is not a path inside the repository")
        if type(self.size) is not int or self.size < 0:
            raise ValueError(f"{self.path} has no size")
        if self.digest is not None and not DIGEST.fullmatch(self.digest):
            raise ValueError(f"{self.path} has no usable hash")

    def matches(self, file: Path, advance: Advance) -> bool:
        """Hashes the file, without leaving it in the page cache."""
        if len(self.digest or "") == _SHA256_LENGTH:
            digest = hashlib.sha256()
        else:
            digest = hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        with file.open("rb", buffering=0) as stream:
            if os.fstat(stream.fileno()).st_size != self.size:
                return False
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
                release_file(stream.fileno(), stream.tell() - len(block), len(block))
                advance(len(block))
        return digest.hexdigest() == self.digest


@dataclass(frozen=True)
class Manifest:
    repo: str
    commit: str
    files: tuple[FileEntry, ...]
    listed: bool = True
    """False when it covers only what another tool left in the cache, which may be less than the commit."""

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files)

    def without(self, exclude: Iterable[str]) -> "Manifest":
        """Leaves out the given patterns, and then the copies of the weights that vLLM would ignore."""
        patterns = tuple(exclude)
        kept = [entry for entry in self.files if not matches(entry.path, patterns)]
        redundant = redundant_patterns(entry.path for entry in kept)
        return replace(self, files=tuple(entry for entry in kept if not matches(entry.path, redundant)))
