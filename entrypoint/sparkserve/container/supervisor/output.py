"""Reads a child's output in blocks of whole lines, in constant memory."""

import codecs
import os
import threading
from collections.abc import Callable

from sparkserve.container.supervisor.journal import Journal

_BLOCK = 1 << 16
_DRAIN_TIMEOUT = 5.0


class Output:
    """Hands each redacted block to `consume`, on a thread of its own, and closes the pipe at its end."""

    def __init__(self, pipe: int, journal: Journal, consume: Callable[[str], None]) -> None:
        self._pipe = pipe
        self._journal = journal
        self._consume = consume
        self._thread = threading.Thread(target=self._pump, name="output", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        self._thread.join(_DRAIN_TIMEOUT)

    def _pump(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        pending = ""
        while data := os.read(self._pipe, _BLOCK):
            pending += decoder.decode(data)
            # Progress bars end their lines with a carriage return.
            end = max(pending.rfind("\n"), pending.rfind("\r")) + 1
            if end:
                block, pending = self._journal.redact(pending[:end]), pending[end:]
                self._consume(block)
            elif len(pending) > _BLOCK:
                # A line without end goes out in pieces, less what could be the start of a secret.
                pending = self._journal.redact(pending)
                end = max(0, len(pending) - self._journal.longest_secret)
                block, pending = pending[:end], pending[end:]
                self._consume(block)
        if pending:
            self._consume(self._journal.redact(pending) + "\n")
        os.close(self._pipe)
