"""Gathers one process's lines into exceptions: their frames, their further lines, and how they chain."""

import re
from dataclasses import dataclass, field
from typing import Literal

HEADER = "Traceback (most recent call last)"
ABORT = "what():"

_MAX_FRAME_LINES = 2000
_MAX_FURTHER_LINES = 200
_FURTHER_LINES_KEPT = 12
"""Of the later ones, only the first that names an error is kept."""
_MAX_MESSAGE = 600
_CLASS = r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?::|$)"
_AT_START = re.compile(_CLASS)
_BEHIND_A_LABEL = re.compile(
    r"(?:[\]|>):\d]|\dZ|\bstd(?:err|out)(?: F)?| -) {0,3}\t?(?<![\w.])(?=\S{6})" + f"({_CLASS})"
)
_BEHIND_WORDS = re.compile(r"\s((?:\w+\.)*[A-Z]\w+(?:Error|Exception): )")
# A launcher may log all that it captures at a low level, with a mark between its own words and the line.
_NO_LABEL = re.compile(
    r"(?i)\b(?:raise|except|warn\w*|ignor\w+|retry\w*|skip\w*)\b|warning: |\b(?:info|debug)\b(?!.*[|-] +$)"
)
_NAMES_AN_ERROR = re.compile(r"\w(?:Error|Exception)[(:]|\berror:")
_AFTER_FRAMES = re.compile(r"(?:\w+\.)+[A-Z]\w*(?::|$)|(?:[A-Z][a-z]+){2,}(?::|$)|" + _CLASS)
_FRAME = re.compile(r' +File "([^"]+)", line (\d+)')
_GROUP_MARGIN = re.compile(r"^ +[|+] ")
_BOILERPLATE = re.compile(
    r"For further information visit|CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE"
    r"|Search for `cuda|Exception raised from|frame #\d|Set TORCH\w+=|[\s^~=-]*$"
)
_ANOTHER_RECORD = re.compile(
    r"(?:INFO|WARNING|ERROR|DEBUG)\b|\[|Process \S+:$|\d{4}-\d\d-\d\d|/\S+:\d+: \w*Warning"
)
_PYDANTIC_TAIL = re.compile(r" \[type=\w+, input_value=.*")
_SAYS_NOTHING = re.compile(r"[\w.]+$|.*:$|.*returned non-zero exit status \d+\.$")
_COMPILED_GRAPH = re.compile(
    r"_inductor/|torch_compile_cache|aot_compile|_aot_autograd/|/compilation/caching"
)


@dataclass
class Raised:
    headline: str
    link: Literal["", "caused", "handled"] = ""
    """Whether the process's last exception caused this one, or was being handled."""
    in_compiled_graph: bool = False
    further: list[str] = field(default_factory=list)
    place: str = ""
    """The last frame's file, line and source."""
    late_error: str = ""
    """From far down a long message, such as a compiler's."""

    @property
    def text(self) -> str:
        start = " ".join([self.headline, *self.further])[:_MAX_MESSAGE]
        return f"{start[: _MAX_MESSAGE // 4]} ... {self.late_error}" if self.late_error else start

    def add(self, line: str) -> None:
        """Take a further line of the message."""
        if len(self.further) < _FURTHER_LINES_KEPT and len(self.text) < _MAX_MESSAGE // 2:
            self.further.append(line)
        elif _NAMES_AN_ERROR.search(line) and not (
            self.late_error or any(map(_NAMES_AN_ERROR.search, self.further))
        ):
            self.late_error = line[:_MAX_MESSAGE]

    @property
    def says_nothing(self) -> bool:
        return bool(_SAYS_NOTHING.match(self.text))


class Tracebacks:
    """Reads the lines of one process."""

    def __init__(self) -> None:
        self.last: Raised | None = None
        self._label = re.compile("")
        """What a launcher puts before each line, as seen before the traceback's first."""
        self._link: Literal["", "caused", "handled"] = ""
        self._frames_left = self._further_left = 0
        self._ignored = self._in_compiled_graph = False
        self._place = ""

    @property
    def in_frames(self) -> bool:
        return self._frames_left > 0 and not self._ignored

    @property
    def wants_next_line(self) -> bool:
        return bool(self._frames_left or self._further_left)

    def pass_over(self) -> None:
        """Count a line that is not part of the exception."""
        self._frames_left, self._further_left = max(0, self._frames_left - 1), max(0, self._further_left - 1)

    def read(self, text: str) -> Raised | None:
        """Return the exception that starts on this line. A further line is added to `last`."""
        if "Exception ignored " in text:  # Python says so of a failed clean-up.
            self._ignored, self._further_left = True, 0
        elif HEADER in text:
            label = _GROUP_MARGIN.sub("", text.partition(HEADER)[0]).removesuffix("Exception Group ")
            self._label = _like(label)
            if self._further_left and self.last and self.last.text.endswith(":"):
                self._link = "caused"  # its message is another process's traceback
            self._frames_left, self._further_left, self._in_compiled_graph = _MAX_FRAME_LINES, 0, False
        elif "During handling of the above exception" in text:
            self._link, self._further_left = "handled", 0
        elif "was the direct cause of the following exception" in text:
            self._link, self._further_left = "caused", 0
        else:
            found = self._label.match(text)
            return self._read_unlabelled(_GROUP_MARGIN.sub("", text[found.end() :] if found else text))
        return None

    def _read_unlabelled(self, text: str) -> Raised | None:
        if ABORT in text:
            return self._begin(f"an abort in native code: {text.partition(ABORT)[2].strip()}")
        if self._frames_left:
            self._frames_left -= 1
            self._in_compiled_graph |= bool(_COMPILED_GRAPH.search(text))
            if _AFTER_FRAMES.match(text):
                return self._begin(text)
            if frame := _FRAME.match(text):
                self._place = f"{frame[1].rpartition('/')[2]}, line {frame[2]}"
            elif text.startswith("    ") and self._place and ": " not in self._place:
                self._place += f": {text.strip()[:200]}"
            if text.startswith(" "):
                return None
        elif self._further_left and not _ANOTHER_RECORD.match(text):
            self._further_left -= 1
            if self.last and (self.last.text.endswith(":") or not _AT_START.match(text)):
                if not _BOILERPLATE.match(text := text.strip()):
                    self.last.add(_PYDANTIC_TAIL.sub("", text))
                return None
        self._further_left = 0
        if _AT_START.match(text):
            return self._begin(text)
        found = _BEHIND_A_LABEL.search(text, 0, 400) or _BEHIND_WORDS.search(text, 0, 400)
        if found and found[1] != "Error:" and not _NO_LABEL.search(label := text[: found.start(1)]):
            self._label = _like(label)
            return self._begin(text[found.start(1) :])
        return None

    def _begin(self, headline: str) -> Raised | None:
        raised = Raised(headline, self._link, self._in_compiled_graph, place=self._place)
        self._place = ""
        ignored = self._ignored or headline.startswith(("KeyboardInterrupt", "SystemExit"))
        self._link, self._frames_left, self._ignored, self._in_compiled_graph = "", 0, False, False
        if ignored:
            return None
        self.last, self._further_left = raised, _MAX_FURTHER_LINES
        return raised


def _like(label: str) -> re.Pattern[str]:
    """A pattern for this label with other numbers in it, such as a later time. A blank line may end in it."""
    pattern = r"\d+".join(map(re.escape, re.split(r"\d+", label.rstrip()[:400])))
    return re.compile(pattern + (rf"\s{{0,{len(label) - len(label.rstrip())}}}"))
