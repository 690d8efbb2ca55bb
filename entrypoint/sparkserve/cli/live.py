"""The progress of `smoke` and `bench`: a live bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from sparkserve.cli.output import say
from sparkserve.probe.progress import Progress
from sparkserve.probe.reply import Reply


class _Lines(Progress):
    def step(self, label: str) -> None:
        say(label)


class _Streams(bars.ProgressColumn):
    """Counts the replies and their tokens in the display's own thread, which spares the timed loop."""

    def __init__(self) -> None:
        super().__init__()
        self.replies: list[Reply] = []

    def render(self, task: bars.Task) -> Text:
        replies = list(self.replies)
        writing = [reply.chunks for reply in replies if reply.chunks]
        if not writing:
            return Text("waiting" if replies else "")
        # Until `usage` arrives, chunks are a lower bound.
        tokens = sum(chunks[-1].tokens_so_far or len(chunks) for chunks in writing)
        return Text(f"{len(writing)}/{len(replies)} answering, {tokens:,} tokens")


class _Bar(Progress):
    def __init__(self) -> None:
        self._streams = _Streams()
        self.display = bars.Progress(
            bars.BarColumn(bar_width=12),
            bars.TimeElapsedColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.description}", markup=False),
            self._streams,
            console=Console(stderr=True),
            refresh_per_second=2,
            transient=True,
            speed_estimate_period=86400,  # one step can take many minutes
        )
        self._task = self.display.add_task("connecting", total=None)

    def begin(self, total: int) -> None:
        self.display.update(self._task, total=total)

    def step(self, label: str) -> None:
        self._streams.replies = []
        self.display.update(self._task, description=label)

    def watch(self, reply: Reply) -> None:
        self._streams.replies.append(reply)

    def advance(self) -> None:
        self.display.advance(self._task)


@contextmanager
def live_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    bar = _Bar()
    with bar.display:
        yield bar
