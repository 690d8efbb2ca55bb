"""Messages and progress on standard error: a bar on a terminal, an occasional line in a log."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib.util import find_spec
from typing import TypeVar

from sparkserve.base.findings import Finding

Say = Callable[[str], None]
"""Takes one message for the user."""
Notify = Callable[[str | Finding], None]
"""Takes one message for the user, or a warning."""
Advance = Callable[[int], None]
"""Takes the number of bytes just moved. Any thread may call it."""

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_WORKERS = 8
_FIRST_INTERVAL = 2.0
_LONGEST_INTERVAL = 30.0


def say(message: str) -> None:
    """Write a message. A reader that has left, as `tee` does at Ctrl-C, must not end the work halfway."""
    try:
        print(message, file=sys.stderr, flush=True)
    except BrokenPipeError:
        silence(sys.stderr.fileno())


def silence(descriptor: int) -> None:
    """Discard all that is written to a descriptor whose reader is gone."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def format_size(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def _progress_line(title: str, done: int, total: int | None, elapsed: float) -> str:
    if total is None:
        return f"{title}: {format_size(done)}, {format_size(done / elapsed)}/s"
    done = max(min(done, total), 0)
    line = f"{title}: {done / max(total, 1):.0%} of {format_size(total)}"
    if not done:
        return line
    rate = done / elapsed
    return f"{line}, {format_size(rate)}/s, {timedelta(seconds=round((total - done) / rate))} left"


@contextmanager
def _lines(title: str, total: int | None, report: Say) -> Iterator[Advance]:
    """Report often at first, then more slowly, so that hours of downloading do not flood a log."""
    guard, finished = threading.Lock(), threading.Event()
    done, started = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done
        with guard:
            done += count

    def tick() -> None:
        interval = _FIRST_INTERVAL
        while not finished.wait(interval):
            report(_progress_line(title, done, total, time.monotonic() - started))
            interval = min(interval * 1.3, _LONGEST_INTERVAL)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield advance
    finally:
        finished.set()
        ticker.join()


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def _draws_bars() -> bool:
    """Whether a bar can be shown. The layer that we add to other people's images has no rich."""
    return sys.stderr.isatty() and find_spec("rich") is not None


def _display(title: str, total: int | None, report: Say) -> AbstractContextManager[Advance]:
    return _bar(title, total) if report is say and _draws_bars() else _lines(title, total, report)


@contextmanager
def byte_progress(title: str, total: int | None) -> Iterator[Advance]:
    """Show how many of `total` bytes have been moved, for as long as the block runs."""
    if not _draws_bars():
        say(f"{title}...")
    with _display(title, total, say) as advance:
        yield advance


class _AbandonedError(Exception):
    """Ends a job whose caller was interrupted."""


class ParallelTransfer:
    """Runs jobs that move bytes on several threads, and shows their joint progress.

    With `say` as `report`, a terminal gets a bar. Any other `report` gets lines.
    """

    def __init__(self, label: str, total: int, report: Say) -> None:
        self._display = _display(label, total, report)
        self._advance: Advance | None = None
        self._before_run = 0
        self._abandoned = False

    def advance(self, amount: int) -> None:
        """Count bytes as moved. Before `run`, they count as there already."""
        if self._abandoned:
            raise _AbandonedError
        if self._advance:
            self._advance(amount)
        else:
            self._before_run += amount

    def run(self, work: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
        """Run the jobs and return their results in order. After a failure no new job starts.

        The threads are daemons, unlike an executor's, so a stalled connection cannot hold up Ctrl-C.
        """
        waiting = deque(enumerate(jobs))
        guard = threading.Lock()
        results: dict[int, _Result] = {}
        failures: list[Exception] = []

        def drain() -> None:
            while not failures and not self._abandoned:
                with guard:
                    if not waiting:
                        return
                    position, job = waiting.popleft()
                try:
                    results[position] = work(job)
                except Exception as failure:  # noqa: BLE001 - raised again in the calling thread
                    failures.append(failure)

        threads = [threading.Thread(target=drain, daemon=True) for _ in jobs[:_WORKERS]]
        if not threads:
            return []
        with self._display as self._advance:
            self._advance(self._before_run)
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            finally:
                self._abandoned = True
        if failures:
            raise failures[0]
        return [results[position] for position in range(len(jobs))]


# Earlier names.
def to_stderr(line: str) -> None:
    say(line)


note = say
Report = Say
Progress = ParallelTransfer
