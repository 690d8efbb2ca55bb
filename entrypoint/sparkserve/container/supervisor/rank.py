"""What the head's and a worker's supervisor have in common."""

import signal
import time
from collections.abc import Callable
from dataclasses import replace

from sparkserve.base.findings import Finding, Refusal
from sparkserve.container.supervisor.admission import LOWERED, WEIGHTS_BYTES, admit
from sparkserve.container.supervisor.boot import Boot
from sparkserve.container.supervisor.job import Failure, Job
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.preparation import Preparation
from sparkserve.protocol.routes import ROUTES
from sparkserve.protocol.state import duration


class Stopped(Exception):
    """The user asked the supervisor to stop."""


class StopSignals:
    """Turns a signal into `Stopped` at the next pause, so that no step is left half done."""

    def __init__(self) -> None:
        self._received = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._receive)

    def _receive(self, number: int, frame: object) -> None:
        self._received = True

    def pause(self, seconds: float = 0.25) -> None:
        if not self._received:
            time.sleep(seconds)
        if self._received:
            raise Stopped


class Rank:
    def __init__(self, job: Job, journal: Journal, signals: StopSignals) -> None:
        self.job = job
        self.tunables = job.tunables
        self.journal = journal
        self.state = journal.state
        self._signals = signals
        self._env = dict(job.env)
        self.engine: Boot | None = None
        """The boot that runs, or ran last."""

    def pause(self) -> None:
        self.journal.flush()
        self._signals.pause(min(0.25, self.tunables.probe_interval / 2))

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not until():
            self.pause()

    def finish_preparing(self, preparation: Preparation) -> None:
        try:
            while (extra := preparation.poll()) is None:
                self.pause()
        except Stopped:
            self.journal.set_status("stopping")
            preparation.end(self.tunables.stop_timeout)
            raise
        finally:
            preparation.end(0)
        self._env |= extra

    def run_engine(self, answered: Callable[[Boot], bool], called_off: Callable[[], bool]) -> Failure | None:
        """Run vLLM until it fails or `called_off` says that another rank has. Nothing of it is left after."""
        self._begin_boot()
        try:
            boot = self.engine = Boot(self._admitted(), self._env, self.journal)
        except Refusal as refusal:
            return Failure(refusal.findings, "final")
        symptom = None
        try:
            while not (symptom := boot.check()) and not called_off():
                if boot.served_since is None:
                    if answered(boot):
                        self._become_ready(boot)
                elif time.monotonic() - boot.served_since > self.tunables.stable_after:
                    self._become_stable()
                self.pause()
            self.journal.say(
                f"Stopping {self.job.engine.title}: {symptom.message if symptom else 'another rank is down'}."
            )
        except Stopped:
            self.journal.set_status("stopping")
            raise
        finally:
            # Unhealthy first, because cleaning up takes a while.
            if self.state.status == "ready":
                self.journal.set_status("restarting")
            failure = boot.end(symptom)
        return failure

    def _admitted(self) -> Job:
        """The job with the memory share that is free now. Raises `Refusal` if the weights do not fit."""

        def report(news: str | Finding) -> None:
            if isinstance(news, Finding):
                self.journal.warn(news)
            else:
                self.journal.say(news)

        self.journal.withdraw(LOWERED)
        weights = int(self._env[WEIGHTS_BYTES]) if WEIGHTS_BYTES in self._env else None
        argv = admit(self.job, weights, report, after_a_boot=self.state.boots > 1, wait=self.wait)
        return replace(self.job, argv=argv)

    def _begin_boot(self) -> None:
        if self.state.boots:
            self.journal.new_log()
            self.state.times = {}
        self.state.boots += 1
        self.state.models = []
        if self.state.status == "failed":
            self.journal.set_status("restarting")
        self.journal.enter("start")
        self.journal.save(durable=True)

    def _become_ready(self, boot: Boot) -> None:
        boot.mark_ready()
        self.state.models, self.state.route = boot.models, boot.route
        self.journal.set_status("ready")
        proof = f"{ROUTES[boot.route].answer} came back" if boot.route else "the head has answered"
        self.journal.say(f"Ready after {duration(sum(self.state.times.values()))}: {proof}.")

    def _become_stable(self) -> None:
        if self.state.restarts or self.state.failed_before:
            self.state.restarts, self.state.failed_before = 0, False
            self.journal.save()
