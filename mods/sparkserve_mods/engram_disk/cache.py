"""A cache of equally wide rows that occupies a fixed amount of memory."""

import numpy as np
from numpy.typing import NDArray

from sparkserve_mods.engram_disk.errors import EngramDiskError

_WAYS = 8
_BOOKKEEPING_BYTES = 16
"""For each row: its key and when it was last used."""
_EMPTY = -1


class RowCache:
    """Keeps recently used rows in memory.

    Set-associative, dropping the least recently used row of a set. Keys are hashes, so they spread.
    """

    def __init__(self, size: int, width: int) -> None:
        self._sets = size // (_WAYS * (width + _BOOKKEEPING_BYTES))
        if self._sets < 1:
            raise EngramDiskError(f"a cache of {size:,} bytes is too small for rows of {width} bytes")
        # Unlike `zeros`, `full` touches every page: the memory is taken before vLLM measures what is left.
        self._keys = np.full((self._sets, _WAYS), _EMPTY, np.int64)
        self._used = np.full((self._sets, _WAYS), 0, np.int64)
        self._rows = np.full((self._sets, _WAYS, width), 0, np.uint8)
        self._clock = 0

    @property
    def size(self) -> int:
        return self._keys.nbytes + self._used.nbytes + self._rows.nbytes

    def get(self, keys: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
        """Which of the distinct `keys` are present, and the rows of those."""
        self._clock += 1
        sets = keys % self._sets
        matches = self._keys[sets] == keys[:, None]
        present = matches.any(axis=1)
        slots = sets[present], matches[present].argmax(axis=1)
        self._used[slots] = self._clock
        return present, self._rows[slots]

    def put(self, keys: NDArray[np.int64], rows: NDArray[np.uint8]) -> None:
        """Adds absent `keys`. Of several that share a set, one call keeps the first."""
        self._clock += 1
        sets, kept = np.unique(keys % self._sets, return_index=True)
        slots = sets, self._used[sets].argmin(axis=1)
        self._keys[slots], self._used[slots], self._rows[slots] = keys[kept], self._clock, rows[kept]
