"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

_SECONDS_BETWEEN_LINES = 10

Advance = Callable[[int], None]


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _lines(title: str, total: int | None) -> Advance:
    guard = threading.Lock()
    done, last_line = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last_line
        with guard:
            done += count
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                note(f"{title}: {done / 1e6:,.0f}" + (f" of {total / 1e6:,.0f} MB" if total else " MB"))

    note(f"{title}...")
    return advance


@contextmanager
def byte_progress(title: str, total: int | None) -> Iterator[Advance]:
    """A function that any thread may call with the bytes it has just moved."""
    if not sys.stderr.isatty():
        yield _lines(title, total)
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


Report = Callable[[str], None]

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_WORKERS = 8
_FIRST_INTERVAL = 2.0
_LONGEST_INTERVAL = 30.0


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


class _AbandonedError(Exception):
    """Ends a job whose caller was interrupted."""


class Progress:
    def __init__(self, label: str, total: int, report: Report) -> None:
        self._label = label
        self._total = total
        self._report = report
        self._done = 0
        self._lock = threading.Lock()
        self._abandoned = False

    def advance(self, amount: int) -> None:
        if self._abandoned:
            raise _AbandonedError
        with self._lock:
            self._done += amount

    def run(self, work: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
        """The jobs' results, in order. After a failure, running jobs finish but no new one starts.

        The threads are daemons, unlike an executor's, so a stalled connection cannot hold up Ctrl-C.
        """
        waiting = deque(enumerate(jobs))
        results: dict[int, _Result] = {}
        failures: list[Exception] = []

        def drain() -> None:
            while not failures and not self._abandoned:
                with self._lock:
                    if not waiting:
                        return
                    position, job = waiting.popleft()
                try:
                    results[position] = work(job)
                except Exception as failure:  # noqa: BLE001 - raised again in the calling thread
                    failures.append(failure)

        threads = [threading.Thread(target=drain, daemon=True) for _ in jobs[:_WORKERS]]
        try:
            for thread in threads:
                thread.start()
            self._watch(threads)
        finally:
            self._abandoned = True
        if failures:
            raise failures[0]
        return [results[position] for position in range(len(jobs))]

    def _watch(self, threads: Sequence[threading.Thread]) -> None:
        """Lines come quickly at first, then more slowly, so that hours of downloading do not flood a log."""
        started = time.monotonic()
        interval = _FIRST_INTERVAL
        due = started + interval
        for thread in threads:
            while thread.is_alive():
                thread.join(max(due - time.monotonic(), 0))
                if (now := time.monotonic()) >= due:
                    self._report(self._line(now - started))
                    interval = min(interval * 1.3, _LONGEST_INTERVAL)
                    due = now + interval

    def _line(self, elapsed: float) -> str:
        done = max(min(self._done, self._total), 0)
        line = f"{self._label}: {done / max(self._total, 1):.0%} of {format_size(self._total)}"
        if not done:
            return line
        rate = done / elapsed
        return f"{line}, {format_size(rate)}/s, {timedelta(seconds=round((self._total - done) / rate))} left"
