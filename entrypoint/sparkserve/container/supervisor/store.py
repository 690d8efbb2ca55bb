"""Writes the state folder: its lock, the state file and the boots' logs."""

import fcntl
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sparkserve.base.files import write_atomically
from sparkserve.base.findings import refuse
from sparkserve.protocol.state import (
    FIRST_FAILURE_LOG,
    LOCK_FILE,
    LOG_FOLDER,
    STATE_FILE,
    State,
    boot_logs,
)

KEPT_LOGS = 10
# The file is padded to this size, so that on a full disk it can still be rewritten where it lies.
_STATE_BYTES = 32 << 10
_LOCK_PATIENCE = 1.0
_CUT = b"\n[sparkserve] The middle of this log was cut to keep it within BOOT_LOG_MIB.\n"


def lock_folder(folder: Path) -> int:
    """Claim the folder for as long as the returned descriptor is open."""
    (folder / LOG_FOLDER).mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o644)
    # Readers take the lock for an instant to see whether it is free.
    deadline = time.monotonic() + _LOCK_PATIENCE
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.02)
    os.close(descriptor)
    raise refuse(
        "already-running",
        f"another supervisor is already using {folder}",
        "Stop it first with `sparkserve stop RECIPE`.",
    )


def write_state(folder: Path, state: State, *, durable: bool = False) -> None:
    """Save the state, even on a full disk. `durable` makes it survive a host that freezes."""
    text = json.dumps(state.as_json(), indent=1).encode().ljust(_STATE_BYTES - 1) + b"\n"
    path = folder / STATE_FILE
    try:
        write_atomically(path, text, durable=durable, sole_writer=True)
    except OSError:
        if not path.is_file():
            raise
        with path.open("r+b") as file:
            file.write(text)
            file.truncate()


class BootLog:
    """One boot's log. When it reaches its limit it keeps its start and its end."""

    def __init__(self, folder: Path, limit: int) -> None:
        earlier = boot_logs(folder)
        number = int(earlier[-1].stem.removeprefix("boot-")) + 1 if earlier else 1
        for old in earlier[: 1 - KEPT_LOGS]:
            old.unlink(missing_ok=True)
        self.path = folder / LOG_FOLDER / f"boot-{number:06}.log"
        self._limit = limit
        self._file = self.path.open("w+b", buffering=0)

    def write(self, data: bytes) -> None:
        if self._file.tell() + len(data) > self._limit:
            self._cut_middle()
        while data:
            data = data[self._file.write(data) :]

    def _cut_middle(self) -> None:
        """Cut out the middle, in place and in small pieces, which needs neither disk space nor memory."""
        part, end = self._limit // 4, self._file.tell()
        self._file.seek(part)
        self._file.write(_CUT)
        for offset in range(end - part, end, 1 << 18):
            self._file.write(os.pread(self._file.fileno(), 1 << 18, offset))
        self._file.truncate()

    def keep_as_first_failure(self) -> None:
        kept = self.path.with_name(FIRST_FAILURE_LOG)
        kept.unlink(missing_ok=True)
        try:
            os.link(self.path, kept)
        except OSError:  # Not every file system has hard links.
            shutil.copyfile(self.path, kept)

    def close(self) -> None:
        self._file.close()
