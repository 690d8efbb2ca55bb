"""Fetches one whole file through huggingface_hub's Xet, and gives up on a transfer that stands still."""

import errno
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from huggingface_hub import errors

from sparkserve.base.console import Advance
from sparkserve.base.paths import cache_root
from sparkserve.weights.retry import Interrupted

STALL_SECONDS = 300.0


def fetch_whole(download: Callable[..., object], target: Path, advance: Advance) -> None:
    """Fetch `target` from its first byte. `download` is `hf_hub_download` with the file chosen."""
    # Not the one in HF_HOME, which a root container may own.
    os.environ.setdefault("HF_XET_CACHE", str(cache_root() / "xet"))
    scratch = target.with_suffix(".whole")
    target.unlink(missing_ok=True)
    if scratch.exists():
        shutil.rmtree(scratch)
    scratch.mkdir()
    folder = tempfile.mkdtemp(dir=scratch)  # An abandoned transfer may still write to its own.
    outcome: Future[object] = Future()
    moved_at, abandoned = time.monotonic(), False

    def moved(written: int) -> None:
        nonlocal moved_at
        if abandoned:
            raise Interrupted("the transfer was abandoned")
        moved_at = time.monotonic()
        advance(written)

    def work() -> None:
        try:
            outcome.set_result(download(cache_dir=folder, local_dir=folder, tqdm_class=_meter(moved)))
        except Exception as problem:  # noqa: BLE001 - raised again in the calling thread
            outcome.set_exception(problem)

    threading.Thread(target=work, daemon=True).start()  # The library has no way to cancel one transfer.
    try:
        while not wait([outcome], STALL_SECONDS / 10).done:
            if time.monotonic() - moved_at > STALL_SECONDS:
                abandoned = True
                raise Interrupted(f"no byte arrived for {STALL_SECONDS:g} s")
        Path(str(outcome.result())).replace(target)
    except (errors.HfHubHTTPError, errors.OfflineModeIsEnabled):
        raise
    except (RuntimeError, OSError) as problem:
        # Xet's errors, and the library's for a lost connection, have only a text.
        if getattr(problem, "errno", None) is not None:
            raise
        if "No space left on device" in str(problem):
            raise OSError(errno.ENOSPC, "No space left on device") from problem
        raise Interrupted(str(problem)) from problem
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _meter(moved: Advance) -> Any:
    """A class with as much of a tqdm bar as huggingface_hub uses, which passes on the bytes written."""

    class Meter(AbstractContextManager["Meter"]):
        def __init__(self, total: int | None = None, **_: object) -> None:
            self.total = total

        def update(self, amount: float | None = 1) -> None:
            if amount:
                moved(int(amount))

        def update_transfer(self, amount: float | None = 1) -> None:
            if amount:  # Received, and not yet written.
                moved(0)

        def _ignore(self, *_: object, **__: object) -> None:
            return None

        __exit__ = set_postfix_str = set_transfer_postfix_str = refresh = _ignore

    return Meter
