"""Reads byte ranges of files in parallel, past the page cache."""

import errno
import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sparkserve_mods.engram_disk.aio import ReadQueue
from sparkserve_mods.engram_disk.errors import EngramDiskError

_BLOCK = 4096
"""Direct reads start and end on multiples of this, which suits drives with either sector size."""
_DEPTH = 512
_SPAN = 1 << 20


class DirectReader:
    """Reads files past the page cache.

    On a Spark the page cache competes with the GPU for memory, so files are opened with `O_DIRECT`.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._descriptors: dict[Path, int] = {}
        weakref.finalize(self, _close, self._descriptors)
        for path in set(paths):
            self._descriptors[path] = _open(path)
        # A row may straddle two blocks. An anonymous mapping is aligned as direct reads require.
        self._memory = np.frombuffer(mmap.mmap(-1, _DEPTH * 2 * _BLOCK), np.uint8)
        self._queue = ReadQueue(self._memory.reshape(_DEPTH, 2 * _BLOCK))

    def descriptor(self, path: Path) -> int:
        return self._descriptors[path]

    def read_rows(
        self, descriptors: NDArray[np.int64], offsets: NDArray[np.int64], out: NDArray[np.uint8]
    ) -> None:
        """Fills each row of `out` from the file and offset at the same index."""
        width = out.shape[1]
        if width > _BLOCK:
            raise EngramDiskError(f"a row of {width:,} bytes is over the limit of {_BLOCK:,}")
        windows = sliding_window_view(self._memory, width)
        for first in range(0, len(offsets), _DEPTH):
            batch = slice(first, first + _DEPTH)
            skips = offsets[batch] % _BLOCK
            needed = skips + width
            results = self._queue.read(descriptors[batch], offsets[batch] - skips, _whole_blocks(needed))
            if (failed := np.flatnonzero(results < needed)).size:
                bad = failed[0]
                raise self._failure(descriptors[first + bad], offsets[first + bad], results[bad])
            out[batch] = windows[np.arange(len(skips)) * 2 * _BLOCK + skips]

    def read_span(self, path: Path, offset: int, out: NDArray[np.uint8]) -> None:
        """Fills a one-dimensional `out` with consecutive bytes."""
        descriptor = self._descriptors[path]
        for first in range(0, len(out), _SPAN):
            part, start = out[first : first + _SPAN], offset + first
            skip = start % _BLOCK
            needed = skip + len(part)
            try:
                got = os.preadv(descriptor, [self._memory[: _whole_blocks(needed)]], start - skip)
            except OSError as problem:
                raise self._failure(descriptor, start, -(problem.errno or errno.EIO)) from problem
            if got < needed:
                raise self._failure(descriptor, start, got)
            part[:] = self._memory[skip:needed]

    def _failure(self, descriptor: int, offset: int, result: int) -> EngramDiskError:
        path = next(path for path, opened in self._descriptors.items() if opened == descriptor)
        cause = os.strerror(-result) if result < 0 else "short read"
        return EngramDiskError(
            f"cannot read {path} at byte {offset:,}: {cause}. "
            "Check the drive, then repair the file with `sparkserve download RECIPE`."
        )


def _whole_blocks(size: int | NDArray[np.int64]) -> NDArray[np.int64]:
    return (np.asarray(size) + _BLOCK - 1) // _BLOCK * _BLOCK


def _open(path: Path) -> int:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError as problem:
        if problem.errno != errno.EINVAL:
            raise EngramDiskError(f"cannot open {path}: {problem.strerror}") from problem
        raise EngramDiskError(
            f"the file system of {path} does not support direct reads (O_DIRECT). "
            "Keep the checkpoint on a local ext4 or XFS drive."
        ) from problem


def _close(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
