"""File operations that survive interruption and concurrent callers."""

import hashlib
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sparkserve.image.progress import note
from sparkserve.plan.findings import refuse
from sparkserve.plan.flock import holding

_MOVE_HOME = "Free some space, or set SPARKSERVE_HOME to a folder on a larger disk."


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the name `path` only if the block ends well."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source.resolve(), destination)
    except OSError:
        shutil.copy2(source, destination)


def require_space(folder: Path, needed: int, purpose: str, fix: str = _MOVE_HOME) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise refuse(
            "disk-full",
            f"{purpose} needs {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free",
            fix,
        )


def exclusive(path: Path, activity: str) -> AbstractContextManager[None]:
    return holding(path, lambda: note(f"Waiting for another sparkserve that is {activity}..."))
