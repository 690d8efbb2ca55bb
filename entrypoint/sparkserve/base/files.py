"""Read text as people really save it, and write files in ways that survive interruption and other callers."""

import codecs
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sparkserve.base.console import format_size, say
from sparkserve.base.findings import refuse

MAX_BYTES = 1_000_000
_MOVE_HOME = "Free some space, or set SPARKSERVE_HOME to a folder on a larger disk."


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path, *, mode: int | None = None, sole_writer: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the name `path` only if the block ends well.

    With `mode`, the scratch file exists already, and nobody else has had the chance to open it. A
    `sole_writer`, which holds a lock, always uses the same scratch name, so that kills leave no pile of them.
    """
    # Random, since process numbers repeat between containers that share a folder.
    name = f"{path.name}.new" if sole_writer else f".{path.name}.{os.urandom(8).hex()}.tmp"
    scratch = path.with_name(name)
    try:
        if mode is not None:
            scratch.unlink(missing_ok=True)
            scratch.touch(mode, exist_ok=False)
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(
    path: Path,
    text: str | bytes,
    *,
    mode: int | None = None,
    durable: bool = False,
    sole_writer: bool = False,
) -> None:
    """Replace a file in one step. `durable` waits for the disk, so that it is whole after a power cut."""
    with replacing(path, mode=mode, sole_writer=sole_writer) as scratch, scratch.open("wb") as file:
        file.write(text.encode() if isinstance(text, str) else text)
        if durable:
            file.flush()
            os.fsync(file.fileno())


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
            f"{purpose} needs {format_size(needed)}, and {folder} has {format_size(free)} free",
            fix,
        )


def exclusive(path: Path, activity: str) -> AbstractContextManager[None]:
    """Hold the lock file `path`, and tell the user if that means waiting."""
    return holding(path, lambda: say(f"Waiting for another sparkserve that is {activity}..."))


@contextmanager
def holding(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the lock file `path`, after any other holder. The kernel lets go when a holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def is_held(path: Path) -> bool:
    """Tell whether some process holds the lock file `path`."""
    try:
        with path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def read_text(path: Path, label: str | None = None, *, limit: int = MAX_BYTES) -> str:
    """Read UTF-8 or UTF-16 text, with `\\n` line ends and no byte-order mark. `label` is for messages."""
    label = label or str(path)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as problem:  # the second for a NUL in the name
        raise refuse(
            "unreadable-file",
            f"cannot read {label}: {getattr(problem, 'strerror', problem)}",
            "Check the path and its permissions.",
        ) from None
    return decoded(data, label, limit)


def decoded(data: bytes, label: str, limit: int = MAX_BYTES) -> str:
    """What `read_text` makes of a file's bytes."""
    if len(data) > limit:
        raise refuse(
            "file-too-large",
            f"{label} is larger than the limit of {limit / 1e6:.2g} MB",
            "Check that this is the right file.",
        )
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise refuse("bad-encoding", f"{label}, line {line} is not UTF-8 text", "Save it as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise refuse("bad-encoding", f"{label}, line {line} holds a NUL byte", "Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
