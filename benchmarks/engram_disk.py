"""Memory and speed of the engram-disk row store, beside a plain memory map of the same tables.

    python -m benchmarks.engram_disk [--folder DIR] [--cache-mib 384]

Writes two random tables, together ten times the cache, and deletes them afterwards. A step asks for what one
rank of four asks for: 6 rows for each token from each table. It times the host's part only: fetching the
bytes, not copying them to a GPU. Exits with 1 if the store takes more than its cache plus 10%.
"""

import argparse
import hashlib
import mmap
import os
import platform
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sparkserve.weights.headers import TensorInfo
from sparkserve_mods.engram_disk.checkpoint import Table
from sparkserve_mods.engram_disk.store import RowStore, Share
from tests.support.cached_pages import evict, page_cache_bytes

MIB = 1 << 20
VALUE_BYTES, SCALE_BYTES, HEADS, HEADER_BYTES = 256, 8, 6, 1000
DECODE_TOKENS, PREFILL_TOKENS = 6, 4096  # one token and five drafts; one chunk
DECODE_STEPS, PREFILL_STEPS = 50, 3
STORE, PLAIN_MAP, RANDOM_MAP = "engram-disk", "memory map", "memory map, MADV_RANDOM"

Fetch = Callable[[NDArray[np.int64]], tuple[NDArray[np.uint8], NDArray[np.uint8]]]


@dataclass(frozen=True)
class Result:
    milliseconds: list[float]
    """Medians: decode and prefill of new rows, then of the same rows again."""
    memory: int
    """The tables' pages in the page cache, plus the growth of the process.

    For the store that is its peak, with the cache overrun. For a map it is what one prefill chunk leaves.
    """
    digest: str


def write_table(path: Path, rows: int, rng: np.random.Generator) -> Table:
    values = TensorInfo(path, "F8_E4M3", (rows, VALUE_BYTES), HEADER_BYTES, rows * VALUE_BYTES)
    scales = TensorInfo(path, "F8_E8M0", (rows, SCALE_BYTES), values.offset + values.size, rows * SCALE_BYTES)
    size = scales.offset + scales.size
    with path.open("wb") as file:
        while left := size - file.tell():
            file.write(rng.bytes(min(left, 16 * MIB)))
    evict(path)
    return Table(values, scales)


class MappedTables:
    def __init__(self, tables: list[Table], advice: int) -> None:
        self._tables = tables
        self._maps = []
        for table in tables:
            with table.values.path.open("rb") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            self._maps[-1].madvise(advice)

    def fetch(self, ids: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        values, scales = [], []
        for table, mapping, rows in zip(self._tables, self._maps, ids, strict=True):
            values.append(np.ndarray(table.values.shape, np.uint8, mapping, table.values.offset)[rows])
            scales.append(np.ndarray(table.scales.shape, np.uint8, mapping, table.scales.offset)[rows])
        return np.stack(values), np.stack(scales)

    def forget(self) -> None:
        """A Spark has no room to keep the real tables' pages, so new rows must come from the drive."""
        for table, mapping in zip(self._tables, self._maps, strict=True):
            mapping.madvise(mmap.MADV_DONTNEED)
            evict(table.values.path)


def status_bytes(field: str) -> int:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024


def measure(reader: str, tables: list[Table], cache_size: int) -> Result:
    rows, rng, digest = tables[0].values.shape[0], np.random.default_rng(1), hashlib.sha256()
    for table in tables:
        evict(table.values.path)
    resident, own = status_bytes("VmRSS"), status_bytes("RssAnon")
    fetch: Fetch
    if reader == STORE:
        fetch, maps = RowStore([Share(table, range(rows)) for table in tables], cache_size).fetch, None
    else:
        maps = MappedTables(tables, mmap.MADV_RANDOM if reader == RANDOM_MAP else mmap.MADV_NORMAL)
        fetch = maps.fetch

    def new_ids(tokens: int) -> NDArray[np.int64]:
        return rng.integers(0, rows, (len(tables), tokens * HEADS))

    def timed(ids: NDArray[np.int64]) -> float:
        start = time.perf_counter()
        fetched = fetch(ids)
        elapsed = time.perf_counter() - start
        for part in fetched:
            digest.update(part.data)
        return elapsed * 1000

    new, repeated = [], []
    for tokens, steps in ((DECODE_TOKENS, DECODE_STEPS), (PREFILL_TOKENS, PREFILL_STEPS)):
        samples = []
        for _ in range(steps):
            if maps:
                maps.forget()
            ids = new_ids(tokens)
            samples.append((timed(ids), timed(ids)))
        new.append(statistics.median(first for first, _ in samples))
        repeated.append(statistics.median(second for _, second in samples))

    if not maps:
        # Twice as many rows as the cache can hold.
        for _ in range(2 * cache_size // (len(tables) * PREFILL_TOKENS * HEADS * VALUE_BYTES)):
            fetch(new_ids(PREFILL_TOKENS))
    cached = sum(page_cache_bytes(table.values.path) for table in tables)
    grown = status_bytes("RssAnon") - own if maps else status_bytes("VmHWM") - resident
    return Result([*new, *repeated], grown + cached, digest.hexdigest())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="a folder on the drive to measure")
    parser.add_argument("--cache-mib", type=int, default=384)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the tables are deleted
    cache_size = arguments.cache_mib * MIB
    rows = -(-10 * cache_size // (2 * (VALUE_BYTES + SCALE_BYTES)))
    print(f"{platform.machine()}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    print(f"cache {arguments.cache_mib:,} MiB, tables {10 * arguments.cache_mib:,} MiB\n")
    print("| Reader | Decode, new | Prefill, new | Decode, repeated | Prefill, repeated | Memory |")
    print("|---|---|---|---|---|---|")
    results = {}
    with tempfile.TemporaryDirectory(prefix="engram-benchmark-", dir=arguments.folder) as folder:
        rng = np.random.default_rng(0)
        tables = [write_table(Path(folder, f"table-{index}"), rows, rng) for index in range(2)]
        for reader in (STORE, PLAIN_MAP, RANDOM_MAP):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                result = results[reader] = process.submit(measure, reader, tables, cache_size).result()
            times = " | ".join(f"{value:,.{2 if value < 10 else 0}f} ms" for value in result.milliseconds)
            print(f"| {reader} | {times} | {result.memory / MIB:,.0f} MiB |", flush=True)
    agree = len({result.digest for result in results.values()}) == 1
    excess = results[STORE].memory / cache_size - 1
    print(f"\nPeak memory: the cache {excess:+.1%}. The readers' rows {'agree' if agree else 'DIFFER'}.")
    return 0 if agree and excess <= 0.1 else 1


if __name__ == "__main__":
    sys.exit(main())
