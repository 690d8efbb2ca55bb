"""The row store against real files. Needs NumPy, but not vLLM."""

import errno
import os
import signal
from unittest.mock import patch

import numpy as np
import pytest

from sparkserve.weights.headers import TensorInfo
from sparkserve_mods.engram_disk import aio
from sparkserve_mods.engram_disk.cache import RowCache
from sparkserve_mods.engram_disk.checkpoint import Table
from sparkserve_mods.engram_disk.errors import EngramDiskError
from sparkserve_mods.engram_disk.store import RowStore, Share, configured_cache_size
from tests.support.cached_pages import evict, page_cache_bytes

ROWS, HEADER = 20_000, 1001
SCALES_ON_DISK, SCALES_IN_MEMORY, ROOM_FOR_ALL = 100_000, 1_000_000, 50_000_000


def write_table(path, seed, rows=ROWS):
    """Rows straddle blocks, and the file ends inside one."""
    rng = np.random.default_rng(seed)
    values, scales = (rng.integers(0, 256, (rows, width), np.uint8) for width in (256, 8))
    path.write_bytes(bytes(HEADER) + scales.tobytes() + values.tobytes())
    table = Table(
        TensorInfo(path, "F8_E4M3", values.shape, HEADER + scales.nbytes, values.nbytes),
        TensorInfo(path, "F8_E8M0", scales.shape, HEADER, scales.nbytes),
    )
    return table, values, scales


@pytest.fixture
def share(tmp_path):
    return Share(write_table(tmp_path / "table.safetensors", 0)[0], range(ROWS))


@pytest.mark.parametrize("cache_size", [SCALES_ON_DISK, SCALES_IN_MEMORY, ROOM_FOR_ALL])
def test_rows_equal_the_files_whatever_the_cache_has_dropped(tmp_path, cache_size):
    tables = [write_table(tmp_path / f"{seed}.safetensors", seed) for seed in (1, 2)]
    owned = [range(5000, 12_000), range(13_001, ROWS)]
    store = RowStore([Share(table[0], rows) for table, rows in zip(tables, owned, strict=True)], cache_size)
    assert 0.95 * cache_size < store.memory <= cache_size
    rng = np.random.default_rng(0)
    edges = np.array([[-1, rows.start - 1, rows.start, rows.stop - 1, rows.stop] for rows in owned])
    for ids in (edges, *(rng.integers(-1, ROWS, (2, count)) for count in (0, 1, 30_000, 700, 700))):
        fetched = store.fetch(ids)
        for index, ((_, *stored), rows) in enumerate(zip(tables, owned, strict=True)):
            mine = (ids[index] >= rows.start) & (ids[index] < rows.stop)
            for got, source in zip(fetched, stored, strict=True):
                assert np.array_equal(got[index, mine], source[ids[index, mine]])
                assert not got[index, ~mine].any()


def test_offsets_past_four_gigabytes(tmp_path):
    path, rows = tmp_path / "sparse.safetensors", 20_000_000
    with path.open("wb") as file:
        file.seek(rows * 264 - 256)
        file.write(bytes(range(256)))
    table = Table(
        TensorInfo(path, "F8_E4M3", (rows, 256), rows * 8, rows * 256),
        TensorInfo(path, "F8_E8M0", (rows, 8), 0, rows * 8),
    )
    values, _ = RowStore([Share(table, range(rows))], SCALES_ON_DISK).fetch(np.array([[rows - 1]], np.int32))
    assert values.tobytes() == bytes(range(256))


def test_a_row_is_read_once(share):
    store = RowStore([share], ROOM_FOR_ALL)
    store.fetch(np.tile(np.arange(5000), (1, 3)))
    assert store.rows_read == 5000
    store.fetch(np.arange(4000, 5100)[None])
    assert store.rows_read == 5100


def test_the_cache_drops_the_least_recently_used_row():
    cache = RowCache(8 * (4 + 16), 4)  # one set
    for key in range(9):
        cache.put(np.array([key]), np.full((1, 4), key, np.uint8))
        cache.get(np.array([0]))
    present, rows = cache.get(np.arange(9))
    assert np.flatnonzero(~present).tolist() == [1]
    assert rows[:, 0].tolist() == [0, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("cache_size", [SCALES_ON_DISK, SCALES_IN_MEMORY])
def test_nothing_enters_the_page_cache(share, cache_size):
    path = share.table.values.path
    evict(path)
    if page_cache_bytes(path):
        pytest.skip("the temporary folder's file system keeps its files in memory")
    RowStore([share], cache_size).fetch(np.arange(ROWS)[None])
    assert page_cache_bytes(path) == 0
    path.read_bytes()
    assert page_cache_bytes(path) > 0


@pytest.mark.parametrize("lost", [1, 100_000])
def test_a_short_read_names_the_file_and_is_not_cached(share, lost):
    store, path = RowStore([share], SCALES_IN_MEMORY), share.table.values.path
    os.truncate(path, path.stat().st_size - lost)
    for _ in range(2):
        with pytest.raises(EngramDiskError, match=r"table\.safetensors at byte [\d,]+: short read"):
            store.fetch(np.array([[3, ROWS - 1]]))


def test_short_scales_are_found_at_the_start(share):
    os.truncate(share.table.values.path, HEADER + 5000)
    with pytest.raises(EngramDiskError, match=r"table\.safetensors at byte 1,001: short read"):
        RowStore([share], SCALES_IN_MEMORY)


def test_a_read_that_the_kernel_rejects_names_the_file(share):
    store, path = RowStore([share], SCALES_ON_DISK), share.table.values.path
    with path.open("ab") as unreadable:
        os.dup2(unreadable.fileno(), store._reader.descriptor(path))
    with pytest.raises(EngramDiskError, match=r"table\.safetensors at byte [\d,]+: Bad file descriptor"):
        store.fetch(np.array([[3, 9000]]))


def test_a_failing_drive_names_the_file(share):
    store = RowStore([share], SCALES_ON_DISK)
    with (
        patch.object(aio.ReadQueue, "read", return_value=np.array([8192, -errno.EIO])),
        pytest.raises(EngramDiskError, match=r"table\.safetensors at byte 2,465,001: Input/output error"),
    ):
        store.fetch(np.array([[3, 9000]]))


def test_signals_do_not_disturb_reads(tmp_path):
    table, values, _ = write_table(tmp_path / "table.safetensors", 5)
    store = RowStore([Share(table, range(ROWS))], SCALES_ON_DISK)
    previous = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    try:
        fetched, _ = store.fetch(np.arange(ROWS)[None])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert np.array_equal(fetched[0], values)


def test_a_file_system_without_direct_reads_is_refused(share):
    with (
        patch.object(os, "open", side_effect=OSError(errno.EINVAL, "Invalid argument")),
        pytest.raises(EngramDiskError, match=r"table\.safetensors does not support direct reads"),
    ):
        RowStore([share], SCALES_ON_DISK)


def test_rows_beyond_the_table_are_refused(share):
    with pytest.raises(EngramDiskError, match="rows 10,000 to 20,000 of 256 bytes are needed"):
        RowStore([Share(share.table, range(10_000, ROWS + 1))], SCALES_ON_DISK)


def test_the_cache_is_four_gib_unless_set(monkeypatch):
    monkeypatch.delenv("SPARKSERVE_ENGRAM_CACHE_GIB", raising=False)
    assert configured_cache_size() == 4 << 30
    monkeypatch.setenv("SPARKSERVE_ENGRAM_CACHE_GIB", " 0.5 ")
    assert configured_cache_size() == 1 << 29


@pytest.mark.parametrize("text", ["", "4GB", "0", "-1", "nan", "inf", "100000"])
def test_a_bad_cache_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("SPARKSERVE_ENGRAM_CACHE_GIB", text)
    with pytest.raises(EngramDiskError, match=f"SPARKSERVE_ENGRAM_CACHE_GIB is '{text}'"):
        configured_cache_size()
