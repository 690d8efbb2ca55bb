"""Who is at work on a recipe: one start at a time, and a `stop` that cancels it.

Both are lock files in the recipe's state folder, so neither outlives its process.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from sparkserve.base.files import exclusive, holding, is_held
from sparkserve.base.findings import Refusal, refuse
from sparkserve.base.paths import state_root

START_LOCK = "start.lock"
STOP_LOCK = "stop.lock"
_POLL = 0.1
_CANCEL_PATIENCE = 120

_claims: dict[tuple[int, str], Callable[[], None]] = {}
"""This process's starts, by thread and recipe."""
_undoing = threading.Event()


class Cancelled(KeyboardInterrupt):
    """`stop` has cancelled this start. It unwinds as Ctrl-C does, and leaves `starting` as a refusal."""


def is_starting(name: str) -> bool:
    """Tell whether a launcher is at work on this recipe."""
    return is_held(state_root() / name / START_LOCK)


def starting_recipes() -> list[str]:
    """List the recipes that a launcher is at work on."""
    return [lock.parent.name for lock in sorted(state_root().glob(f"*/{START_LOCK}")) if is_held(lock)]


@contextmanager
def starting(name: str) -> Iterator[Callable[[], None]]:
    """Be the recipe's only launcher, until the block ends or a `stop` cancels it.

    The main thread is interrupted wherever it is. Any other must call the yielded function between its steps.
    A block inside another for the same recipe joins it.
    """
    folder, key = state_root() / name, (threading.get_ident(), name)
    if key in _claims:
        yield _claims[key]
        return
    while is_held(folder / STOP_LOCK):  # a stop that came first is not meant for this start
        time.sleep(_POLL)
    try:
        with (
            _watching(folder / STOP_LOCK) as heed_stop,
            exclusive(folder / START_LOCK, f"starting {name}"),
        ):
            _claims[key] = heed_stop
            yield heed_stop
    except Cancelled:
        message = f"`sparkserve stop` cancelled the start of {name}"
        raise refuse("cancelled", message, "Start it again when you want it.") from None
    finally:
        _claims.pop(key, None)


@contextmanager
def undoing() -> Iterator[None]:
    """Mark the bringing back of an earlier server, which a closed terminal must not cut short."""
    _undoing.set()
    try:
        yield
    finally:
        _undoing.clear()


def is_undoing() -> bool:
    return _undoing.is_set()


@contextmanager
def stopping(name: str) -> Iterator[bool]:
    """Cancel the recipe's start, and keep new ones waiting. Yields whether there was one."""
    folder = state_root() / name
    if not is_starting(name):
        yield False
        return
    with holding(folder / STOP_LOCK, lambda: None):
        time.sleep(3 * _POLL)  # so that the launchers that wait for their turn see it too
        deadline = time.monotonic() + _CANCEL_PATIENCE
        while is_starting(name):
            if time.monotonic() > deadline:
                raise _deaf_launcher(name)
            time.sleep(_POLL)
        yield True


def _deaf_launcher(name: str) -> Refusal:
    message = f"the launcher that is starting {name} has not ended in {_CANCEL_PATIENCE} s"
    fix = f"End the process that holds {state_root() / name / START_LOCK}, then stop again."
    return refuse("stop-failed", message, fix)


@contextmanager
def _watching(stop_lock: Path) -> Iterator[Callable[[], None]]:
    asked, over = threading.Event(), threading.Event()
    interruptible = threading.current_thread() is threading.main_thread()
    heeded, older = False, psutil.Process().children(recursive=True)

    def heed_stop() -> None:
        nonlocal heeded
        if asked.is_set() and not over.is_set():
            heeded = True
            raise Cancelled

    def on_signal(*_: object) -> None:
        if not heeded:  # or the cleaning up would be cut short
            heed_stop()

    def watch(thread: int) -> None:
        while not over.wait(_POLL):
            if is_held(stop_lock):
                asked.set()
                if interruptible:
                    signal.pthread_kill(thread, signal.SIGUSR1)
                    _interrupt_children(but=older)
                return

    with ExitStack() as stack:
        if interruptible:
            stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, on_signal))
        watcher = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(over.set)
        yield heed_stop


def _interrupt_children(*, but: list[psutil.Process]) -> None:
    """Interrupt a build or a copy that this start has begun, as Ctrl-C on a terminal would."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if child not in but and os.getpgid(child.pid) == os.getpgrp():
                child.send_signal(signal.SIGINT)
