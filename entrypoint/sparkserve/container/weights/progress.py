"""Runs jobs side by side and reports on them in plain lines, which suit a terminal and a log alike."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

Report = Callable[[str], None]
Advance = Callable[[int], None]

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
