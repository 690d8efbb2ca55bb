"""Gives back the page cache that weight files occupy.

On unified memory those pages compete with the GPU's allocations and are not reliably reclaimed in time.
"""

import os
from pathlib import Path


def release_file(descriptor: int, start: int = 0, length: int = 0) -> None:
    """Drop a file from the page cache.

    Needs no privileges. Pages that some process has mapped stay where they are.
    """
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_DONTNEED)


def release_pages(folder: Path) -> int:
    """Releases every readable file under the folder, and returns their size in bytes."""
    covered = 0
    for path in folder.rglob("*"):
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                # The kernel keeps pages that are not on disk yet, as after a copy.
                _write_back(file.fileno())
                release_file(file.fileno())
                covered += os.fstat(file.fileno()).st_size
    return covered


def _write_back(descriptor: int) -> None:
    if not os.fstatvfs(descriptor).f_flag & os.ST_RDONLY:
        os.fsync(descriptor)
