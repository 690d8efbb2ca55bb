"""Finds the engine's files in /dev/shm, which hold memory after a crash.

With the host's IPC namespace the folder is shared with other programs, other servers among them. A file
counts as the engine's only if it appeared after the engine started and one of its processes has it mapped.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_FOLDER = Path("/dev/shm")
# A file is created first and mapped later, so a new one is looked for more than once.
_UNDECIDED_SECONDS = 5.0


def _listing() -> dict[tuple[str, int], float]:
    """Each file's name and inode, with the present moment."""
    try:
        with os.scandir(_FOLDER) as entries:
            return dict.fromkeys(((entry.name, entry.inode()) for entry in entries), time.monotonic())
    except FileNotFoundError:
        return {}


def _mapped_inodes(pid: int) -> set[int]:
    """Return the inodes in /dev/shm that a process has mapped.

    Names would not do: a semaphore stays mapped under the temporary name that it was made with.
    """
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return {int(line.split()[4]) for line in maps if b" /dev/shm/" in line}
    except OSError:  # The process has just ended.
        return set()


class SharedMemory:
    def __init__(self) -> None:
        """Note what exists now, which must be before the engine can have created anything."""
        self._known = set(_listing())
        self._undecided: dict[tuple[str, int], float] = {}
        self._ours: set[tuple[str, int]] = set()

    def has_news(self) -> bool:
        present = _listing()
        self._known &= present.keys()
        self._ours &= present.keys()
        self._undecided = {
            file: self._undecided.get(file, now) for file, now in present.items() if file not in self._known
        }
        return bool(self._undecided)

    def claim(self, pids: Iterable[int]) -> None:
        mapped = {inode for pid in pids for inode in _mapped_inodes(pid)}
        for file, seen in self._undecided.items():
            if file[1] in mapped:
                self._ours.add(file)
            if file[1] in mapped or time.monotonic() - seen > _UNDECIDED_SECONDS:
                self._known.add(file)

    def remove(self) -> None:
        for name, _ in self._ours & _listing().keys():
            with suppress(FileNotFoundError, PermissionError):
                (_FOLDER / name).unlink()
