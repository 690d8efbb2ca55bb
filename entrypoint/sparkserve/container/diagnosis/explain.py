"""Finds the root cause in a log, which is rarely its last traceback. Works on a stream, in bounded memory."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

from sparkserve.base.entries import shown
from sparkserve.base.findings import Finding, error, has_errors
from sparkserve.container.diagnosis.course import BANNERS, CLUES, MILESTONES, STARTED, Course
from sparkserve.container.diagnosis.lines import MAX_LINE, MAX_PROCESSES, Line, parse_line, unwrapped
from sparkserve.container.diagnosis.signatures import Need, Signature, signatures
from sparkserve.container.diagnosis.tracebacks import ABORT, HEADER, Raised, Tracebacks
from sparkserve.engines.known import ENGINES

OWN_PREFIX = "[sparkserve] "
"""Starts each line that the supervisor adds to a log."""

_BOOT_BEGINS = tuple(f"Phase: starting {engine.title}" for engine in ENGINES.values())
_CONTEXT = 6000
_BLOCK = 1 << 16
_CLUES = ("Error", "Exception", "exception", OWN_PREFIX, HEADER, ABORT, *CLUES)
_SIGNS_OF_LIFE = ("POST /", "generation throughput: ")
_GENERATING = re.compile(r"generation throughput: (?!0\.0 )\d")
_ANSWER = re.compile(r'"POST /\S*(?:completions|responses|messages|embeddings)\S* HTTP/[\d.]+" ([24])\d\d')
_ANSWERS_TO_OUTLIVE = 3
"""A streamed answer's status is logged before the engine sees the request, so one proves little."""
_OWN_ERROR = re.compile(r"error: (?P<message>.*) \[(?P<code>[a-z0-9-]+)\]$")
_RANK_LABEL = re.compile(r"\ufeff?rank (\d{1,2}) +\| ?")
# These only say that some other process failed.
_ECHOES = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|EngineDeadError|CancelledError"
    r"|RuntimeError: cancelled|Executor failed|See (?:root cause|stack trace)|ExceptionGroup"
)
_AFTERMATH = ("killed", "native-crash")
"""A process that is going down after an exception often ends in one of these."""


@dataclass(frozen=True)
class Cause:
    finding: Finding
    recognised: bool = True
    secondary: bool = False
    """Often the effect of another failure, here or on another rank."""
    transient: bool = False
    seen_at: float = field(default_factory=time.monotonic)


@dataclass
class _Sighting:
    cause: Cause
    process: str
    chain: list[Raised] = field(default_factory=list)
    """For an error without a signature: its exception, then those that it led to."""
    answers_since: int = 0

    @property
    def in_api_server(self) -> bool:
        return "apiserver" in self.process.lower()


class Diagnoser:
    def __init__(self, *, lacking: Collection[Need] = ()) -> None:
        self.warnings: dict[str, Finding] = {}
        self._signatures = [each for each in signatures() if each.needs not in lacking]
        self._seen: dict[str, _Sighting] = {}
        """The first sighting of each cause, in the order of the log."""
        self._verdict: list[Finding] = []
        self._context = ""
        self._tracebacks: dict[str, Tracebacks] = {}
        self._course = Course()
        self._of_earlier_run: Finding | None = None

    def feed(self, text: str) -> list[Finding]:
        """Read whole lines, and return the warnings that are new."""
        known = len(self.warnings)
        # Looking for literals in the whole block spares nearly every line a closer look.
        likely = [
            each
            for each in self._signatures
            if each.code not in self.warnings and any(literal in text for literal in each.contains)
        ]
        clues = [*_CLUES, *(literal for each in likely for literal in each.contains)]
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        starts = {start for clue in clues for start in _line_starts(text, clue)}
        if starts or self._seen or self._course.complaint:
            starts.update(start for sign in _SIGNS_OF_LIFE for start in _line_starts(text, sign))
        position = 0
        for start in [*sorted(starts), len(text)]:
            while position < start and self._wants_next_line():
                position = self._read_at(text, position, likely)
            if position <= start < len(text):
                position = self._read_at(text, start, likely)
        self._context = (self._context + text[-_CONTEXT:])[-_CONTEXT:]
        return list(self.warnings.values())[known:]

    def _wants_next_line(self) -> bool:
        waiting = bool(self._course.minutes_waited)
        return waiting or any(each.wants_next_line for each in self._tracebacks.values())

    def _read_at(self, text: str, start: int, likely: list[Signature]) -> int:
        """Read the line that starts here, and return where the next one does."""
        end = text.find("\n", start) + 1 or len(text)
        line = parse_line(text[start : min(end, start + MAX_LINE)])
        for process, tracebacks in self._tracebacks.items():
            if process != line.process or line.harmless:
                tracebacks.pass_over()
        if OWN_PREFIX in line.text and not line.harmless:
            self._read_own(line.text.partition(OWN_PREFIX)[2])
        elif not line.quotes_a_request and not self._read_progress(line):
            context = (self._context + text[max(0, start - _CONTEXT) : start])[-_CONTEXT:]
            self._read_trouble(line, context, likely)
        return end

    def _read_progress(self, line: Line) -> bool:
        """Follow whether the server starts, answers, waits or dies. True if the line says no more."""
        course, was_dying = self._course, self._course.dying
        course.read(line, troubled=bool(self._seen))
        if course.dying and course.serving and not was_dying:
            # What a request raised in the API server is not what ends the engine.
            self._seen = {code: each for code, each in self._seen.items() if not each.in_api_server}
        if line.has(BANNERS):
            self._begin_run()
        elif STARTED in line.text:
            self.forget_errors()
            course.serving = True
        elif line.harmless and line.has(MILESTONES):
            self._outlive_in_boot(line.process)
        elif answer := _ANSWER.search(line.text):
            self._outlive(success=answer[1] == "2")
        elif _GENERATING.search(line.text):
            self._outlive(success=False)  # the figure is an average, which may date from before the error
        else:
            return False
        return True

    def _begin_run(self) -> None:
        """Start afresh, as after a restart by Docker, and remember why the last run ended."""
        if self._course.booting or self._course.serving or self._course.dying:
            self._of_earlier_run = next(filter(_is_error, self._account()), self._of_earlier_run)
        self.forget_errors()
        self._course = Course(booting=True)

    def _outlive_in_boot(self, process: str) -> None:
        """Drop the errors of a process that has gone on to the next step of its boot."""
        if not self._course.dying:
            self._course.complaint = ""
            self._seen = {
                code: each
                for code, each in self._seen.items()
                if each.process != process and not each.in_api_server
            }

    def _outlive(self, *, success: bool) -> None:
        """Drop the errors that a sign of life shows to be survived. `success` is a request's good answer."""
        self._course.serving = True
        if self._course.dying:
            return
        self._course.complaint = ""
        for code, each in list(self._seen.items()):
            each.answers_since += success
            of_a_request = each.in_api_server or (each.chain and (success or not each.process))
            if of_a_request or each.answers_since >= _ANSWERS_TO_OUTLIVE:
                self._seen.pop(code, None)

    def _read_trouble(self, line: Line, context: str, likely: list[Signature]) -> None:
        raised = earlier = None
        if not line.harmless:
            if line.process not in self._tracebacks and len(self._tracebacks) >= MAX_PROCESSES:
                del self._tracebacks[next(iter(self._tracebacks))]
            tracebacks = self._tracebacks.setdefault(line.process, Tracebacks())
            earlier, raised = tracebacks.last, tracebacks.read(line.text)
        first = self._seen.get("exception")
        chain = first.chain if first and raised and raised.link and first.chain[-1] is earlier else []
        text = raised.headline if raised else line.text.strip()
        for signature in likely:
            if finding := signature.match(text, context):
                if finding.level == "warning":
                    self.warnings.setdefault(finding.code, finding)
                    break
                if not line.harmless and not (self._course.stopping and signature.secondary):
                    if chain and all(each.says_nothing for each in chain):
                        self._seen.pop("exception", None)
                    aftermath = finding.code in _AFTERMATH and self._course.dying and first is not None
                    cause = Cause(
                        finding, secondary=signature.secondary or aftermath, transient=signature.transient
                    )
                    self._seen.setdefault(finding.code, _Sighting(cause, line.process))
                return
        if raised is None or self._course.stopping or _ECHOES.search(raised.headline):
            return
        if chain:
            chain[:] = [chain[-1] if chain[0].says_nothing else chain[0], raised]
        elif first is None:
            unknown = Cause(error("exception", raised.headline, ""), recognised=False)
            self._seen["exception"] = _Sighting(unknown, line.process, [raised])

    def _read_own(self, line: str) -> None:
        """Read one of the supervisor's own lines.

        The supervisor knows things that vLLM's output does not show, such as why it stopped the engine.
        """
        if line.startswith(_BOOT_BEGINS):
            self.forget_errors()
            self._verdict, self._course, self._of_earlier_run = [], Course(), None
        elif found := _OWN_ERROR.match(line):
            self._verdict = [*self._verdict[-19:], error(found["code"], found["message"], "")]
        elif line.startswith("  fix: ") and self._verdict and not self._verdict[-1].fix:
            self._verdict[-1] = replace(self._verdict[-1], fix=line.removeprefix("  fix: "))

    def forget_errors(self, before: float = float("inf")) -> None:
        """Drop errors that the engine has outlived."""
        self._seen = {code: each for code, each in list(self._seen.items()) if each.cause.seen_at >= before}
        if before == float("inf"):
            course, self._tracebacks = self._course, {}
            course.dying, course.stopping, course.complaint, course.exit = False, False, "", ""
            course.minutes_waited.clear()

    def cause(self) -> Cause | None:
        """The first known cause, or else the first error of any kind. A bare death comes last."""
        causes = [self._described(each) if each.chain else each.cause for each in list(self._seen.values())]
        known = [cause for cause in causes if cause.recognised and not cause.secondary]
        errors = [cause for cause in causes if cause.finding.code != "engine-died"]
        return next(iter(known or errors or causes), None)

    def _described(self, sighting: _Sighting) -> Cause:
        first, last = sighting.chain[0], sighting.chain[-1]
        if first is last or first.says_nothing:
            text = f"{last.text} (in {last.place})" if last.says_nothing and last.place else last.text
        elif last.link == "handled":
            text = f"{last.text} (raised while handling {first.text})"
        else:
            text = f"{first.text} (which led to {last.text})"
        if self._course.graph_from_cache and not self._course.serving and first.in_compiled_graph:
            finding = error(
                "compile-cache",
                f"the boot failed in a compiled graph, after loading one from the cache: {text}",
                "The cached graph may be stale. Stop the server and run `docker volume rm "
                "sparkserve-compile-cache` (in native mode, delete ~/.cache/sparkserve/compile). "
                "If the error returns, the cache was not the cause.",
            )
        else:
            fix = "This is the first error in the log, and not a known one. Its traceback shows where."
            finding = error("exception", f"the first error was {text}", fix)
        return replace(sighting.cause, finding=finding)

    def findings(self) -> list[Finding]:
        """The warnings, then why the log ends as it does."""
        account, earlier = self._account(), self._of_earlier_run
        if earlier and not any(map(_is_error, account)):
            message = f"an earlier run in this log failed: {earlier.message}"
            account = [
                replace(earlier, message=message, level="warning" if self._course.serving else "error")
            ]
        return [*self.warnings.values(), *account]

    def _account(self) -> list[Finding]:
        """Why the latest run ends as it does."""
        if self._verdict:
            return self._verdict
        if cause := self.cause():
            return [cause.finding]
        course = self._course
        if not (course.dying or course.stopping) and any(
            each.in_frames for each in self._tracebacks.values()
        ):
            message = "the log ends inside a traceback, before the line that names the error"
            return [error("log-cut-short", message, "Save the whole log, and explain that.")]
        return course.ending()

    def weight(self) -> int:
        """How much this log's account counts against another rank's."""
        if self._verdict:
            return 3
        cause = self.cause()
        return 0 if cause is None else 1 if cause.secondary else 2


def _is_error(finding: Finding) -> bool:
    return finding.level == "error"


def _line_starts(text: str, clue: str) -> Iterator[int]:
    end = 0
    while end >= 0 and (position := text.find(clue, end)) >= 0:
        yield text.rfind("\n", 0, position) + 1
        end = text.find("\n", position)


def explain(lines: Iterable[str]) -> list[Finding]:
    """A log's notable warnings, then its root cause. Only the first 4,000 characters of a line are read.

    Lines that `sparkserve logs` has labelled with a rank are read as that rank's own log.
    """
    diagnosers: dict[str, Diagnoser] = defaultdict(Diagnoser)
    blocks: dict[str, list[str]] = defaultdict(list)

    def flush() -> None:
        for rank, block in blocks.items():
            diagnosers[rank].feed("".join(block))
        blocks.clear()

    size = 0
    for line in lines:
        label = _RANK_LABEL.match(line)
        text = unwrapped(line[label.end() if label else 0 :])
        blocks[label[1] if label else ""].append(text.rstrip("\r\n") + "\n")
        size += len(line) + 1
        if size > _BLOCK:
            flush()
            size = 0
    flush()
    ranks = sorted(diagnosers.values(), key=Diagnoser.weight, reverse=True)
    warnings = {code: found for each in diagnosers.values() for code, found in each.warnings.items()}
    endings = [ending for each in ranks if (ending := each.findings()[len(each.warnings) :])]
    found = [*warnings.values(), *max(endings, key=has_errors, default=[])]
    return [replace(each, message=shown("", each.message)) for each in found]
