"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
