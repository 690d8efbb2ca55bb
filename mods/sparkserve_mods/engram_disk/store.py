"""One rank's share of every Engram table, behind one cache and one read queue."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sparkserve.weights.headers import TensorInfo
from sparkserve_mods.engram_disk.cache import RowCache
from sparkserve_mods.engram_disk.checkpoint import Table
from sparkserve_mods.engram_disk.errors import EngramDiskError
from sparkserve_mods.engram_disk.reader import DirectReader

_CACHE_VARIABLE = "SPARKSERVE_ENGRAM_CACHE_GIB"
_DEFAULT_CACHE_GIB = "4"
_ROWS_PER_PASS = 4096
"""Bounds the temporary arrays of a long prefill."""


@dataclass(frozen=True)
class Share:
    table: Table
    rows: range
    """The rows that this rank owns, counted from the start of the whole table."""


def configured_cache_size() -> int:
    """Return the row cache's configured size, in bytes."""
    text = os.environ.get(_CACHE_VARIABLE, _DEFAULT_CACHE_GIB)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    try:
        gib = float(text)
    except ValueError:
        gib = math.nan
    if not 0 < gib < memory:
        raise EngramDiskError(
            f"{_CACHE_VARIABLE} is {text!r}. Give a number above 0 and below this machine's "
            f"{memory:.0f} GiB, such as {_DEFAULT_CACHE_GIB}."
        )
    return int(gib * 2**30)


class RowStore:
    """Fetches rows as stored: the bytes of a row's values, and the bytes of its scales.

    Scales lie apart from values and so cost a second read, for 3% of the bytes. When all of them fit in half
    of the cache's memory, they are kept there.
    """

    def __init__(self, shares: Sequence[Share], cache_size: int) -> None:
        tables = [share.table for share in shares]
        self._reader = DirectReader(part.path for table in tables for part in (table.values, table.scales))
        self._starts = np.array([share.rows.start for share in shares])[:, None]
        self._counts = np.array([len(share.rows) for share in shares])[:, None]
        # A key numbers the owned rows of all tables consecutively.
        self._first_keys = np.cumsum(self._counts) - self._counts[:, 0]
        self._values = _Plane(self._reader, [table.values for table in tables], shares, self._first_keys)
        self._scales = _Plane(self._reader, [table.scales for table in tables], shares, self._first_keys)

        self._resident_scales: NDArray[np.uint8] | None = None
        width = self._values.width + self._scales.width
        if (scale_bytes := int(self._counts.sum()) * self._scales.width) <= cache_size // 2:
            self._resident_scales = self._scales.read_all()
            cache_size -= scale_bytes
            width = self._values.width
        self._cache = RowCache(cache_size, width)
        self._cached_width = width
        self.rows_read = 0
        """How many rows have missed the cache."""

    @property
    def memory(self) -> int:
        """Bytes held for good."""
        return self._cache.size + (0 if self._resident_scales is None else self._resident_scales.nbytes)

    def fetch(self, ids: NDArray[np.integer]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Values and scales, each `[table, id, byte]`, for `ids[table, id]`.

        An id outside this rank's rows gets zeros, as in vLLM's table. That covers -1, which marks no token.
        """
        local = ids.astype(np.int64) - self._starts
        places = np.flatnonzero((local >= 0) & (local < self._counts))
        keys, firsts, inverse = np.unique(
            (local + self._first_keys[:, None]).ravel()[places], return_index=True, return_inverse=True
        )
        values = np.zeros((ids.size, self._values.width), np.uint8)
        scales = np.zeros((ids.size, self._scales.width), np.uint8)
        originals = places[firsts]
        for part in _passes(len(keys)):
            values[originals[part]], scales[originals[part]] = self._distinct_rows(keys[part])
        sources = originals[inverse]
        repeats = np.flatnonzero(sources != places)
        for part in _passes(len(repeats)):
            source, target = sources[repeats[part]], places[repeats[part]]
            values[target], scales[target] = values[source], scales[source]
        return values.reshape(*ids.shape, self._values.width), scales.reshape(*ids.shape, self._scales.width)

    def _distinct_rows(self, keys: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        split = self._values.width
        rows = np.empty((len(keys), self._cached_width), np.uint8)
        present, cached = self._cache.get(keys)
        rows[present] = cached
        if (missing := keys[~present]).size:
            fresh = np.empty((len(missing), self._cached_width), np.uint8)
            self._values.read(missing, fresh[:, :split])
            if self._resident_scales is None:
                self._scales.read(missing, fresh[:, split:])
            self._cache.put(missing, fresh)
            rows[~present] = fresh
            self.rows_read += len(missing)
        scales = rows[:, split:] if self._resident_scales is None else self._resident_scales[keys]
        return rows[:, :split], scales


class _Plane:
    """The values of all tables, or their scales: knows where in which file a key's row lies."""

    def __init__(
        self,
        reader: DirectReader,
        tensors: Sequence[TensorInfo],
        shares: Sequence[Share],
        first_keys: NDArray[np.int64],
    ) -> None:
        self.width = tensors[0].shape[1]
        self._reader = reader
        self._first_keys = first_keys
        self._spans = []
        for tensor, share in zip(tensors, shares, strict=True):
            if tensor.shape[1] != self.width or share.rows.stop > tensor.shape[0]:
                raise EngramDiskError(
                    f"the table in {tensor.path} is {list(tensor.shape)}, and rows {share.rows.start:,} "
                    f"to {share.rows.stop - 1:,} of {self.width} bytes are needed from it"
                )
            self._spans.append((tensor.path, tensor.offset + share.rows.start * self.width, len(share.rows)))
        self._descriptors = np.array([reader.descriptor(path) for path, _, _ in self._spans])
        self._offsets = np.array([offset for _, offset, _ in self._spans])

    def read(self, keys: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        table = np.searchsorted(self._first_keys, keys, side="right") - 1
        offsets = self._offsets[table] + (keys - self._first_keys[table]) * self.width
        self._reader.read_rows(self._descriptors[table], offsets, out)

    def read_all(self) -> NDArray[np.uint8]:
        out = np.empty((sum(count for _, _, count in self._spans), self.width), np.uint8)
        for (path, offset, count), first in zip(self._spans, self._first_keys, strict=True):
            self._reader.read_span(path, offset, out[first : first + count].reshape(-1))
        return out


def _passes(count: int) -> list[slice]:
    return [slice(first, first + _ROWS_PER_PASS) for first in range(0, count, _ROWS_PER_PASS)]
