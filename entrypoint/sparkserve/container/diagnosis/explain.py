"""Finds the root cause in a log, which is rarely its last traceback. Works on a stream, in bounded memory."""

import re
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from sparkserve.base.findings import Finding, error
from sparkserve.container.diagnosis.signatures import Need, Signature, signatures

OWN_PREFIX = "[sparkserve] "
"""Starts each line that the supervisor adds to a log."""

_MAX_LINE = 4000
_CONTEXT = 6000
_BLOCK = 1 << 16
_STARTED = "Application startup complete"
_CHAINED = "During handling of the above exception"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")
_PREFIXES = re.compile(
    r"(?:[\w.-]+ +\| )?"  # docker compose logs
    r"(?:\d{4}-\d\d-\d\dT\S+ )?"  # docker logs --timestamps
    r"(?:\([^()]*pid=\d+[^()]*\) ?)*"  # vLLM's process
    r"(?:\[rank\d+\]: ?)?"  # torch.distributed
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.,]+ \[[^\]]*\] ?)?"
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?::|$)")
_OWN_ERROR = re.compile(r"error: (?P<message>.*) \[(?P<code>[a-z0-9-]+)\]$")
# These only say that some other process failed.
_ECHOES = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|EngineDeadError|CancelledError"
    r"|RuntimeError: cancelled|Executor failed|See (?:root cause|stack trace)"
)


@dataclass(frozen=True)
class Cause:
    finding: Finding
    recognised: bool = True
    secondary: bool = False
    """Often the effect of another failure, here or on another rank."""
    transient: bool = False
    seen_at: float = field(default_factory=time.monotonic)


class Diagnoser:
    def __init__(self, *, lacking: Collection[Need] = ()) -> None:
        self.warnings: dict[str, Finding] = {}
        self._signatures = [each for each in signatures() if each.needs not in lacking]
        self._causes: dict[str, Cause] = {}
        """The first sighting of each, in the order of the log."""
        self._verdict: list[Finding] = []
        self._context = ""
        self._exception_is_last = False

    def feed(self, text: str) -> list[Finding]:
        """Read whole lines, and return the warnings that are new."""
        known = len(self.warnings)
        # Looking for literals in the whole block spares nearly every line a closer look.
        likely = [
            each
            for each in self._signatures
            if each.code not in self.warnings and any(literal in text for literal in each.contains)
        ]
        clues = ["Error", "Exception", OWN_PREFIX, _STARTED, _CHAINED]
        clues += [literal for each in likely for literal in each.contains]
        text = text.replace("\r", "\n")
        for start in sorted({start for clue in clues for start in _line_starts(text, clue)}):
            line = text[start : start + _MAX_LINE].partition("\n")[0]
            context = (self._context + text[max(0, start - _CONTEXT) : start])[-_CONTEXT:]
            self._read(_ESCAPES.sub("", line), context, likely)
        self._context = (self._context + text[-_CONTEXT:])[-_CONTEXT:]
        return list(self.warnings.values())[known:]

    def _read(self, line: str, context: str, likely: list[Signature]) -> None:
        prefixes = _PREFIXES.match(line)
        assert prefixes
        line = line[prefixes.end() :].rstrip()
        if line.startswith(OWN_PREFIX):
            self._read_own(line.removeprefix(OWN_PREFIX))
            return
        if _STARTED in line:
            self.forget_errors()
            return
        survivable = prefixes["level"] in ("DEBUG", "INFO", "WARNING")
        for signature in likely:
            if finding := signature.match(line.strip(), context):
                if finding.level == "warning":
                    self.warnings.setdefault(finding.code, finding)
                elif not survivable:
                    cause = Cause(finding, secondary=signature.secondary, transient=signature.transient)
                    self._causes.setdefault(finding.code, cause)
                return
        if not survivable:
            self._read_unknown(line)

    def _read_unknown(self, line: str) -> None:
        if line.startswith(_CHAINED) and self._exception_is_last:
            # That exception was handled. The next one is what the handler made of it.
            self._causes.pop("exception", None)
        elif _EXCEPTION.match(line):
            self._exception_is_last = "exception" not in self._causes and not _ECHOES.search(line)
            if self._exception_is_last:
                fix = "This is the first error in the log, and not a known one. Its traceback shows where."
                finding = error("exception", f"the first error was {line[:600]}", fix)
                self._causes["exception"] = Cause(finding, recognised=False)

    def _read_own(self, line: str) -> None:
        """Read one of the supervisor's own lines.

        The supervisor knows things that vLLM's output does not show, such as why it stopped the engine.
        """
        if line.startswith("Phase: starting vLLM"):
            self.forget_errors()
            self._verdict = []
        elif found := _OWN_ERROR.match(line):
            self._verdict = [*self._verdict[-19:], error(found["code"], found["message"], "")]
        elif line.startswith("  fix: ") and self._verdict and not self._verdict[-1].fix:
            self._verdict[-1] = replace(self._verdict[-1], fix=line.removeprefix("  fix: "))

    def forget_errors(self, before: float = float("inf")) -> None:
        """Drop errors that the engine has outlived."""
        self._causes = {code: cause for code, cause in list(self._causes.items()) if cause.seen_at >= before}

    def cause(self) -> Cause | None:
        """The first known cause, or else the first error of any kind."""
        causes = list(self._causes.values())
        known = [cause for cause in causes if cause.recognised and not cause.secondary]
        return next(iter(known or causes), None)

    def findings(self) -> list[Finding]:
        cause = self.cause()
        return [*self.warnings.values(), *(self._verdict or ([cause.finding] if cause else []))]


def _line_starts(text: str, clue: str) -> Iterator[int]:
    end = 0
    while end >= 0 and (position := text.find(clue, end)) >= 0:
        yield text.rfind("\n", 0, position) + 1
        end = text.find("\n", position)


def explain(lines: Iterable[str]) -> list[Finding]:
    """A log's notable warnings, then its root cause. Only the first 4,000 characters of a line are read."""
    diagnoser = Diagnoser()
    block: list[str] = []
    size = 0
    for line in lines:
        block.append(line.rstrip("\r\n") + "\n")
        size += len(line) + 1
        if size > _BLOCK:
            diagnoser.feed("".join(block))
            block, size = [], 0
    diagnoser.feed("".join(block))
    return diagnoser.findings()
