"""Splits a log's line into who wrote it and what it says, whatever a launcher has put before it."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

MAX_LINE = 4000
"""Only so many characters of a line are read."""

MAX_PROCESSES = 64
"""Only so many are told apart at a time."""

_LONGEST_PREFIX = 400
_NOISE = re.compile(
    r"(?:\x1b|#033|\^\[)\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]"
    r"|[\ufffd\u241b]?\[\d\d?(?:;\d{1,3})*m(?![\]s])"  # a colour that lost its escape on the clipboard
    r"| \[repeated \d+x across cluster\].*"  # Ray
)
_PROCESS = re.compile(r"(?:(?:\([\w.:-]+ |^\()pid=\d+[^()]*\) ?)+(?:\[rank\d+\]: ?)?|\[rank\d+\]: ?")
_LEVEL = re.compile(
    r"\b(DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.,]+ \[?[\w./-]+:\d+\] ?"  # vLLM
    r"|\b([IWE])\d{3,4} [\d:.]+ [^\]]{1,200}\] ?"  # torch
)
_RECORD_KEYS = ("log", "MESSAGE", "message", "msg", "exc_info")
_TRIAL = "[Autotuner]: Skipping tactic"
"""FlashInfer quotes the error of each kernel that it tries and rejects."""
_ECHOED_REQUEST = re.compile(r"Received request |Generated response |Request \S+ details: ")


@dataclass(frozen=True)
class Line:
    text: str
    """Without the prefixes that vLLM and torch write, and all that stands before them."""
    process: str = ""
    harmless: bool = False
    """Logged below the level of an error."""
    severe: bool = False
    """Logged as an error. A line without a level is neither."""

    def has(self, phrases: Iterable[str]) -> bool:
        return any(phrase in self.text for phrase in phrases)

    @property
    def quotes_a_request(self) -> bool:
        """Whether it holds a client's words, which say nothing about the server."""
        return self.harmless and bool(_ECHOED_REQUEST.match(self.text))


def parse_line(raw: str) -> Line:
    text = _NOISE.sub("", unwrapped(raw)).rstrip()
    level = _LEVEL.search(text, 0, _LONGEST_PREFIX)
    if level and (inner := _PROCESS.match(text, level.end()) or level) and _LEVEL.match(text, inner.end()):
        text = text[level.end() :]  # a launcher has logged vLLM's line as one of its own
        level = _LEVEL.search(text, 0, _LONGEST_PREFIX)
    process = _PROCESS.search(text, 0, level.start() if level else _LONGEST_PREFIX)
    last, letter = level or process, (level[1] or level[2])[0] if level else None
    return Line(
        text[last.end() :] if last else text,
        process[0].strip() if process else "",
        harmless=letter in ("D", "I", "W") or _TRIAL in text,
        severe=letter in ("E", "C"),
    )


def unwrapped(raw: str) -> str:
    """The message of a JSON record, Docker's, journald's or a logger's. Any other line is its own message."""
    if raw.startswith("{"):
        with suppress(ValueError, TypeError, RecursionError):
            record = json.loads(raw)
            if parts := [record[key] for key in _RECORD_KEYS if isinstance(record.get(key), str)]:
                return "\n".join(parts)
    return raw


def bounded_lines(log: TextIO) -> Iterator[str]:
    """The start of each line, in constant memory however long the line is."""
    while line := log.readline(MAX_LINE):
        yield line
        while line and not line.endswith("\n"):
            line = log.readline(1 << 20)
