"""Everything the supervisor tells the world: standard output, the boot's log and the state file."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from sparkserve.base.findings import Finding, warning
from sparkserve.container.diagnosis.explain import OWN_PREFIX
from sparkserve.container.supervisor.store import BootLog, write_state
from sparkserve.protocol.state import State, Status, duration

_STDOUT = 1
_MAX_FINDINGS = 20
_MAX_TEXT = 2000
_DETAIL_INTERVAL = 1.0


class Journal:
    """Writes the supervisor's state and logs.

    Safe to call from any thread. Nothing leaves it unredacted, and a full disk never raises.
    """

    def __init__(self, folder: Path, state: State, secrets: Iterable[str], log_limit: int) -> None:
        self.state = state
        self._folder = folder
        self._secrets = sorted({secret for secret in secrets if secret}, key=len, reverse=True)
        self._log_limit = log_limit
        self._log: BootLog | None = None
        self._lock = threading.RLock()
        self._saved_at = 0.0
        self._unsaved = False
        self._said: list[Finding] = []

    @property
    def longest_secret(self) -> int:
        return len(self._secrets[0]) if self._secrets else 0

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[redacted]")
        return text

    def write(self, text: str) -> None:
        """Pass on text that has been redacted."""
        data = text.encode(errors="replace")
        with self._lock:
            # When the terminal or the pipe's reader has gone, the server and its log carry on.
            with suppress(OSError):
                rest = data
                while rest:
                    rest = rest[os.write(_STDOUT, rest) :]
            if self._log:
                with self._on_disk():
                    self._log.write(data)

    def say(self, message: str) -> None:
        self.write("".join(f"{OWN_PREFIX}{line}\n" for line in self.redact(message).splitlines()))

    def new_log(self) -> None:
        with self._lock, self._on_disk():
            if self._log:
                self._log.close()
            self._log, self._said = None, []
            self._log = BootLog(self._folder, self._log_limit)

    def set_status(self, status: Status) -> None:
        with self._lock:
            self._leave_phase()
            state = self.state
            if status != state.status:
                state.status, state.status_since = status, time.time()
            if status == "ready":
                state.last_times = dict(state.times)
                state.findings = [finding for finding in state.findings if finding.level != "error"]
                state.interrupted_boots = 0
            self.save()

    def enter(self, phase: str) -> None:
        with self._lock:
            state = self.state
            if phase == state.phase:
                return
            self._leave_phase()
            state.phase, state.phase_since = phase, time.time()
            guide = f"; last boot: {duration(state.last_times[phase])}" if phase in state.last_times else ""
            self.say(
                f"Phase: {state.phase_words(phase)} (at {duration(time.time() - state.status_since)}{guide})"
            )
            self.save()

    def _leave_phase(self) -> None:
        state = self.state
        if state.phase:
            spent = state.times.get(state.phase, 0) + time.time() - state.phase_since
            state.times[state.phase] = round(spent, 1)
        state.phase = state.detail = ""

    def set_detail(self, detail: str) -> None:
        """Set the state's detail. Details come quickly, so `flush` saves them."""
        detail = self.redact(detail)[:200]
        with self._lock:
            if detail != self.state.detail:
                self.state.detail, self._unsaved = detail, True

    def warn(self, finding: Finding) -> None:
        finding = self.clean(finding)
        with self._lock:
            if finding not in self.state.findings and len(self.state.findings) < _MAX_FINDINGS:
                self.state.findings.append(finding)
                self.say(str(finding))
                self.save()

    def withdraw(self, code: str) -> None:
        """Drop the warnings that were true of an earlier boot only."""
        with self._lock:
            self.state.findings = [finding for finding in self.state.findings if finding.code != code]
            self._unsaved = True

    def fail(self, status: Status, findings: Iterable[Finding]) -> None:
        """Record why the server is down, in place of any earlier errors."""
        found = [self.clean(finding) for finding in findings]
        with self._lock:
            state = self.state
            for finding in found:
                if finding not in self._said:
                    self.say(str(finding))
            self._said = found
            warnings = [each for each in state.findings if each.level != "error" and each not in found]
            state.findings = warnings + found
            state.last_failure = [finding for finding in found if finding.level == "error"]
            if self._log and not state.failed_before:
                with self._on_disk():
                    self._log.keep_as_first_failure()
                    state.failed_before = True
            self.set_status(status)

    def clean(self, finding: Finding) -> Finding:
        message, fix = self.redact(finding.message), self.redact(finding.fix)
        return replace(finding, message=message[:_MAX_TEXT], fix=fix[:_MAX_TEXT])

    def save(self, *, durable: bool = False) -> None:
        with self._lock, self._on_disk():
            self._saved_at, self._unsaved = time.monotonic(), True
            write_state(self._folder, self.state, durable=durable)
            self._unsaved = False

    def flush(self) -> None:
        if self._unsaved and time.monotonic() - self._saved_at >= _DETAIL_INTERVAL:
            self.save()

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            self.warn(
                warning(
                    "log-unwritable",
                    f"cannot write in {self._folder} ({problem.strerror}), so the saved log has gaps",
                    "Free some disk space. The server keeps running, and its output is still shown in full.",
                )
            )
