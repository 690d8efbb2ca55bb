"""One life of the engine, from its start to the moment that nothing of it is left."""

import errno
import math
import re
import signal
import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from sparkserve.base.findings import Finding, error, refuse
from sparkserve.container.caches import watch_downloads
from sparkserve.container.diagnosis.explain import Cause, Diagnoser
from sparkserve.container.diagnosis.signatures import Need, known_finding
from sparkserve.container.supervisor.client import PROBE_TAG
from sparkserve.container.supervisor.hang import Silence, judge
from sparkserve.container.supervisor.job import Failure, Job
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.memory import MemoryGuard, for_share, oom_kills
from sparkserve.container.supervisor.output import Output
from sparkserve.container.supervisor.page_cache import PageCache
from sparkserve.container.supervisor.probe import Probe
from sparkserve.container.supervisor.processes import Family
from sparkserve.container.supervisor.rehearsal import Rehearsal
from sparkserve.plan.launch import flag_value
from sparkserve.protocol.state import duration

_WEIGHTS_VARIABLES = ("SPARKSERVE_WEIGHTS", "SPARKSERVE_DRAFTER_WEIGHTS")
"""A job's `prepare` names the folders that the engine will load in these."""
_PREFETCHING = "Prefetching checkpoint files"

_PROGRESS_BAR = re.compile(
    r"(Loading \w+ checkpoint shards|thread loading shards|Capturing CUDA graphs)[^\r\n%]{0,80}?(\d{1,3}%)"
)
_LATE_COMPILE = " during inference: "

_DOOM_GRACE = 30.0
"""vLLM does not always exit after it has said that it failed."""
_RECENT = 60.0
"""An error or an OOM kill that the engine outlived by this long is not what ends it."""
_SELF_EXPLAINING = ("memory-guard", "engine-suspended")
_DEATHS = ("engine-exited", "engine-dead", "no-first-answer", "completions-fail")
_READ_THE_LOG = "`sparkserve logs` shows its last words."


def _check_port(job: Job) -> None:
    """Refuse a port that is taken, which vLLM finds out only after its imports."""
    try:
        family, _, _, _, address = socket.getaddrinfo(job.bind_address.strip("[]"), job.port)[0]
        socket.create_server(address[:2], family=family).close()
    except OSError as problem:
        raise refuse(
            "port-in-use" if problem.errno == errno.EADDRINUSE else "cannot-listen",
            f"cannot listen on {job.bind_address} port {job.port}: {problem.strerror}",
            "Stop what listens there (`sparkserve status` lists our servers), or change PORT or "
            "BIND_ADDRESS in .env.",
        ) from problem


def _lacking(job: Job, env: Mapping[str, str]) -> list[Need]:
    """What this deployment does without, so that warnings about it would be noise."""
    lacking: list[Need] = ["cluster"] if job.nodes == 1 else []
    return [*lacking, "gpu"] if "cpu-engine" in env.get("SPARKSERVE_MODS", "").split(",") else lacking


def exit_words(status: int) -> str:
    return (
        f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status < 0
        else (f"exited with status {status}")
    )


def _failure(cause: Cause, *effects: Finding) -> Failure:
    return Failure((cause.finding, *effects), "transient" if cause.transient else "plain", cause.secondary)


class Boot:
    """Starts the engine, or raises `Refusal`. Call `check` until it gives a symptom, then `end`."""

    def __init__(self, job: Job, env: Mapping[str, str], journal: Journal) -> None:
        self.served_since: float | None = None
        self.late_compiles = 0
        self._job = job
        self._engine = job.engine
        self._phase_marker = re.compile("|".join(map(re.escape, job.engine.log.phases)))
        self._supervision = job.tunables
        self._journal = journal
        self._diagnoser = Diagnoser(lacking=_lacking(job, env))
        share = flag_value(job.argv, "--gpu-memory-utilization") if job.memory_check != "off" else None
        guarding = for_share(job.tunables, float(share)) if share else job.tunables
        self._guard = MemoryGuard(guarding, guarded=job.engine.title)
        journal.state.memory_floor_mib = guarding.memory_guard_mib
        self._probe: Probe | None = None
        self._rehearsal = None
        if job.warm_up and job.tunables.warm_up_requests:
            self._rehearsal = Rehearsal(job.warm_up, journal, job.tunables.boot_timeout)
        self._booting = True
        self._page_cache = PageCache([Path(env[name]) for name in _WEIGHTS_VARIABLES if name in env], journal)
        self._started_at = self._checked_at = self._surveyed_at = time.monotonic()
        self._inspected_at = self._compiled_at = self._resumed_at = 0.0
        self._late_compile_at = -math.inf
        self._doomed_at: float | None = None
        self._suspended_since: float | None = None
        self._oom_kills = [oom_kills()] * 2
        if job.rank == 0:
            _check_port(job)
        self._stop_watching = watch_downloads(env, journal.say)
        command = job.engine.command(job.argv, job.python)
        try:
            self._family = Family.spawn(command, {"PYTHONUNBUFFERED": "1", **env})
        except OSError as problem:
            self._stop_watching()
            raise refuse(
                "engine-missing",
                f"cannot run {command[0]}: {problem.strerror}",
                "Rebuild the image with `sparkserve image build`, then run `sparkserve image verify`.",
            ) from problem
        self._output = Output(self._family.output, journal, self._read)

    @property
    def models(self) -> list[str]:
        """The served names, once a completion has come back. Always empty on a worker."""
        return self._probe.models if self._probe else []

    @property
    def route(self) -> str:
        """Where the head's model answered. A worker has no route."""
        return self._probe.route if self._probe else ""

    def mark_ready(self) -> None:
        self._booting = False
        self.served_since = time.monotonic()
        self._diagnoser.forget_errors()
        self._family.survey()
        self._page_cache.release("Serving")

    def note_late_compile(self) -> None:
        """Allow for a kernel that this rank or another has begun to compile while serving."""
        self.late_compiles += 1
        self._late_compile_at = time.monotonic()

    def _read(self, text: str) -> None:
        if PROBE_TAG in text:
            text = "".join(line for line in text.splitlines(keepends=True) if PROBE_TAG not in line)
        self._journal.write(text)
        for notice in self._diagnoser.feed(text):
            self._journal.warn(notice)
        if _LATE_COMPILE in text:
            self.note_late_compile()
        if not self._booting:
            return
        if self._engine.log.loaded in text:  # The KV cache comes next, from the memory that these pages hold.
            self._page_cache.release("Weights loaded")
        if _PREFETCHING in text:
            self._page_cache.prefetching = True
        for marker in self._phase_marker.findall(text):
            if self._journal.state.phase != "requests":  # The log can lag behind the server.
                self._journal.enter(self._engine.log.phases[marker])
        for bar, percent in _PROGRESS_BAR.findall(text)[-1:]:
            if self._journal.state.phase == ("graphs" if "graphs" in bar else "weights"):
                self._journal.set_detail(percent)
        if self._doomed_at is None and any(marker in text for marker in self._engine.log.doomed):
            self._doomed_at = time.monotonic()

    def check(self) -> Finding | None:
        now = time.monotonic()
        if now - self._checked_at > _RECENT:  # The container was paused, and the engine with it.
            self._started_at += now - self._checked_at
            self._resumed_at = now
        self._checked_at = now
        if (status := self._family.poll()) is not None:
            moment = "while starting" if self._booting else "while serving"
            return error(
                "engine-exited", f"{self._engine.title} {exit_words(status)} {moment}", _READ_THE_LOG
            )
        if low_memory := self._guard.check(now):
            self._family.end(0)  # Before any output, which could block on a host that is this short.
            return low_memory
        if self._probe and self._probe.problem:
            return self._probe.problem
        if now - self._inspected_at < min(1, self._supervision.probe_interval):
            return None
        self._inspected_at = now
        self._keep_books(now)
        return self._check_suspended(now) or (self._check_boot if self._booting else self._check_hang)(now)

    def _keep_books(self, now: float) -> None:
        self._family.track_shared_memory()
        if now - self._surveyed_at > _RECENT:
            self._surveyed_at = now
            self._family.survey()
            self._oom_kills = [self._oom_kills[1], oom_kills()]
            if self._probe and not self._booting:
                self._diagnoser.forget_errors(before=self._probe.advanced_at - _RECENT)

    def _check_suspended(self, now: float) -> Finding | None:
        if not (name := self._family.suspended()):
            self._suspended_since = None
        elif self._suspended_since is None:
            self._suspended_since = now
        elif now - self._suspended_since >= self._supervision.probe_interval:
            return error(
                "engine-suspended",
                f"the engine hung: its process {name} was stopped by a signal",
                "Find out what sent SIGSTOP. To pause a server on purpose, use `docker pause`.",
            )
        return None

    def _check_boot(self, now: float) -> Finding | None:
        phase = self._journal.state.phase
        if phase == "weights":
            self._page_cache.during_load(now)
        if self._job.rank > 0:
            self._family.survey()
        elif not self._probe and self._family.listens_on(self._job.port):
            # Not before: whatever else took the port in the meantime must not pass for our server.
            self._probe = Probe(self._job, self._rehearsal)
        if self._doomed_at is not None and now - self._doomed_at > _DOOM_GRACE:
            return error(
                "engine-exited", f"{self._engine.title} failed to start and did not exit", _READ_THE_LOG
            )
        if now - self._started_at > self._supervision.boot_timeout:
            return error(
                "boot-timeout",
                f"no answer after {duration(now - self._started_at)}; "
                f"the last phase was: {self._journal.state.phase_words(phase)}",
                f"If the log shows steady work, raise BOOT_TIMEOUT (now {self._supervision.boot_timeout:g}) "
                "in .env. Compiled kernels are kept, so the next boot gets further.",
            )
        return None

    def _check_hang(self, now: float) -> Finding | None:
        if not self._probe:  # A worker has no server to ask. The head's probe runs through it.
            return None
        step = now - max(self._probe.stepped_at, self._resumed_at)
        late = step > min(2 * self._supervision.probe_interval, self._supervision.hang_timeout / 2)
        if late and self._family.compiling():
            self._compiled_at = now
        token = now - max(self._probe.advanced_at, self._resumed_at)
        silence = Silence(step, now - self._compiled_at, token, now - self._late_compile_at)
        return judge(silence, self._supervision.hang_timeout)

    def end(self, symptom: Finding | None) -> Failure | None:
        """Clean the engine away and explain `symptom`. Without one, report only what the log proves."""
        interrupted = self._rehearsal.interrupted if self._rehearsal else None
        failure = self._end(symptom)
        if failure and interrupted:
            return replace(failure, findings=(*failure.findings, interrupted))
        return failure

    def _end(self, symptom: Finding | None) -> Failure | None:
        self._booting = False
        if self._probe:
            self._probe.close()
        code = symptom.code if symptom else ""
        # What an engine says while it is being stopped is not why it was stopped.
        cause = self._diagnoser.cause()
        survivors = self._family.end(0 if code in _SELF_EXPLAINING else self._supervision.stop_timeout)
        self._output.drain()
        self._stop_watching()
        if survivors:
            stuck = error(
                "engine-unkillable",
                f"processes {survivors} outlived SIGKILL, so they are stuck in the kernel or the GPU driver",
                "Reboot this host. Another start would only compete with them for memory.",
            )
            return Failure((symptom, stuck) if symptom else (stuck,), "final")
        if symptom is None:
            # A server outlives many a failed request, so only a known error counts against one.
            return _failure(cause) if cause and (cause.recognised or not self.served_since) else None
        if code in _SELF_EXPLAINING:
            return Failure((symptom,), "final" if code == "memory-guard" else "plain")
        if code in _DEATHS:
            return _failure(self._cause_of_death() or Cause(symptom, secondary=True))
        return _failure(cause, symptom) if cause else _failure(Cause(symptom, secondary=True))

    def _cause_of_death(self) -> Cause | None:
        cause = self._diagnoser.cause()
        if (not cause or cause.secondary) and oom_kills() != self._oom_kills[0]:
            return Cause(known_finding("oom-kill"))  # Its victim has no chance to log anything.
        return cause
