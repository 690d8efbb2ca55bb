"""Keeps the weights' files out of the page cache while the engine loads them, and afterwards."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from sparkserve.base.findings import warning
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.memory import describe_memory
from sparkserve.weights.pagecache import release_file, release_pages

_INTERVAL = 3.0
_LOG_INTERVAL = 15.0


def _release_clean_pages(folder: Path) -> None:
    """Drop the weights' clean pages from the page cache.

    Unlike `release_pages` it syncs nothing, which would stall the disk that the load is reading.
    """
    for path in folder.rglob("*"):
        if path.is_file() and os.access(path, os.R_OK):
            with path.open("rb") as file:
                release_file(file.fileno())


class PageCache:
    """Frees the weights' pages from the page cache.

    It works on threads: 100 GB take seconds, and the memory guard must not wait.

    The kernel keeps the pages that a loader has mapped, and it has no more use for those that it has copied.
    So a release during the load costs it only the kernel's read-ahead, unless it prefetches whole files.
    """

    def __init__(self, folders: Sequence[Path], journal: Journal) -> None:
        self.prefetching = False
        """The loader fills the cache on purpose, and would have to read everything twice."""
        self._folders = folders
        self._journal = journal
        self._thread: threading.Thread | None = None
        self._released_at = self._logged_at = time.monotonic()

    def during_load(self, now: float) -> None:
        """Free the pages read so far. Call it often while the weights load."""
        if now - self._released_at < _INTERVAL or (self._thread and self._thread.is_alive()):
            return
        self._released_at = now
        if log := now - self._logged_at >= _LOG_INTERVAL:
            self._logged_at = now
        self._start("Loading weights" if log else None, loading=True)

    def release(self, moment: str) -> None:
        self._start(moment, loading=False)

    def _start(self, moment: str | None, *, loading: bool) -> None:
        if self._folders:
            self._thread = threading.Thread(
                target=self._release, args=(moment, loading), name="page-cache", daemon=True
            )
            self._thread.start()

    def _release(self, moment: str | None, loading: bool) -> None:
        try:
            for folder in self._folders:
                if not loading:
                    release_pages(folder)
                elif not self.prefetching:
                    _release_clean_pages(folder)
            if moment:
                self._journal.say(f"{moment}: {describe_memory()}.")
        except OSError as problem:
            message = f"the weights are still in the page cache: {problem}"
            self._journal.warn(warning("page-cache", message, "Run `sparkserve doctor --drop-caches`."))
