"""The progress of a boot: a line that updates itself on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sparkserve.base.console import say

_SECONDS_BETWEEN_LINES = 30

ShowLine = Callable[[Hashable, str], None]
"""Takes the present step, and the text that describes it."""


def status_line() -> AbstractContextManager[ShowLine]:
    """Show progress while the block runs. Every step leaves at least one line behind."""
    return _live_line() if sys.stderr.isatty() else nullcontext(_plain_lines())


def _plain_lines() -> ShowLine:
    shown_step: Hashable = None
    shown_at = 0.0

    def show(step: Hashable, text: str) -> None:
        nonlocal shown_step, shown_at
        if step != shown_step or time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES:
            say(text)
            shown_step, shown_at = step, time.monotonic()

    return show


@contextmanager
def _live_line() -> Iterator[ShowLine]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    shown_step: Hashable = None
    shown_text = ""
    live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)

    def show(step: Hashable, text: str) -> None:
        nonlocal shown_step, shown_text
        if shown_text and step != shown_step:
            live.console.print(Text(shown_text))
        shown_step, shown_text = step, text
        live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        with live:
            yield show
    finally:
        if shown_text:
            say(shown_text)
