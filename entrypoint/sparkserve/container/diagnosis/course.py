"""Follows how far one run of the server got, for a log that ends without an exception or a known line."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace

from sparkserve.base.findings import Finding, error, warning
from sparkserve.container.diagnosis.lines import MAX_PROCESSES, Line

STARTED = "Application startup complete"
BANNERS = ("non-default args: ", "vLLM API server version ")
"""The API server's first words."""
_ENGINE_BEGINS, _LOADING = "Initializing a V1 LLM engine", "Starting to load model"
MILESTONES = (_ENGINE_BEGINS, _LOADING, "Model loading took", "KV cache size: ", "Graph capturing finished")
_FROM_CACHE = "Directly load "
_WAITING = "No available shared memory broadcast block found"
_SHUTDOWN = ("INFO:     Shutting down", "Shutting down FastAPI")
_FATAL_WHILE_SERVING = "EngineCore encountered a"
_ABORTING = "terminate called "
_FATAL = (
    *("EngineCore failed to start", "WorkerProc failed to start", "Engine core initialization failed"),
    *("WorkerProc initialization failed", _FATAL_WHILE_SERVING, "WorkerProc hit an exception"),
    *(_ABORTING, "Application startup failed", "Engine process failed to start"),
    *("EngineCore hit an exception", "Error executing method"),
)
CLUES = (
    *(STARTED, *BANNERS, *MILESTONES, _FROM_CACHE, _WAITING, *_SHUTDOWN, *_FATAL),
    *("ERROR", "CRITICAL", "FATAL", "xited"),
)
"""A line without any of these matters only while a worker is awaited."""

# Compose, `docker ps` and systemd. 130 and 143 answer a request to stop.
_EXIT = re.compile(
    r"(?:^|\S+ )exited with code (?!0|130|143)\d+|Exited \((?!0|130|143)\d+\)"
    r"|(?i:vllm|sparkserve)\S*: Main process exited, code=\w+, status=(?!0|130|143|15/|2/INT)\S+"
)
_COMPLAINT = re.compile(r"(?:^|[|\]] )(?:ERROR|CRITICAL|FATAL)\]?:? +\w")
_IDLE = re.compile(r'HTTP/[\d.]+" |generation throughput: 0\.0|^\W*$')
_STALLED_MINUTES = 5
_KERNEL_LOG = (
    "Look in `journalctl -k` and `journalctl -u earlyoom` for an out-of-memory kill or a GPU fault (Xid)."
)


@dataclass
class Course:
    booting: bool = False
    loading: bool = False
    """The weights. A worker's log shows no other sign of an unfinished boot."""
    serving: bool = False
    dying: bool = False
    stopping: bool = False
    """It began to shut down while nothing was wrong."""
    graph_from_cache: bool = False
    complaint: str = ""
    """The first line at the level of an error that the server has not outlived."""
    exit: str = ""
    minutes_waited: Counter[str] = field(default_factory=Counter)

    def read(self, line: Line, *, troubled: bool) -> None:
        """`troubled` says that an error has been seen, and not outlived."""
        text = line.text
        if _WAITING in text:
            if line.process in self.minutes_waited or len(self.minutes_waited) < MAX_PROCESSES:
                self.minutes_waited[line.process] += 1
            return
        if not _IDLE.search(text):
            self.minutes_waited.clear()
        self.graph_from_cache |= _FROM_CACHE in text
        if line.has(MILESTONES):
            self.booting |= _ENGINE_BEGINS in text
            self.loading = _LOADING in text
        if line.has(_SHUTDOWN):
            self.stopping |= self.serving and not (troubled or self.dying)
        if line.harmless or self.stopping:
            return
        if line.has(_FATAL):
            self.dying = True
            self.serving |= _FATAL_WHILE_SERVING in text
            if _ABORTING in text and not self.complaint:
                self.complaint = text[text.index(_ABORTING) :][:300]
        elif "xited" in text and (found := _EXIT.search(text, 0, 400)):
            self.exit = found[0]
        elif (line.severe or _COMPLAINT.search(text)) and not (self.complaint or self.dying):
            self.complaint = text.strip()[:300]

    def ending(self) -> list[Finding]:
        """What a log without an exception or a known line still shows."""
        if self.dying or self.exit:
            return [self._death()]
        if minutes := max(self.minutes_waited.values(), default=0):
            stalled = warning(
                "worker-stalled",
                f"the log ends with a worker that has not answered for {minutes} min: "
                "it is compiling or stuck",
                "Look at `top` and the log on every node. A compiler at work needs time. If none runs, look "
                "for memory pressure; if the last step was autotuning, try --no-enable-flashinfer-autotune.",
            )
            return [replace(stalled, level="error") if minutes >= _STALLED_MINUTES else stalled]
        if self.complaint:
            message = f"the log holds an error, and no sign that the server outlived it: {self.complaint}"
            return [warning("logged-error", message, "Read the lines around it.")]
        if (self.booting or self.loading) and not self.serving:
            message = "the log ends before the server has started, and holds no error"
            fix = f"If the boot still runs, wait. Otherwise it hung or was killed. {_KERNEL_LOG}"
            return [warning("boot-unfinished", message, fix)]
        return []

    def _death(self) -> Finding:
        what = "the engine died" if self.serving else "the boot failed"
        what += f" ({self.exit})" if self.exit else ""
        if self.complaint:
            message = f"{what}, after the error: {self.complaint}"
            return error("logged-error", message, f"Read the lines around it. {_KERNEL_LOG}")
        message = f"{what}, and this log holds no error from the engine: it was killed, or lines are missing"
        return error("engine-died", message, _KERNEL_LOG)
