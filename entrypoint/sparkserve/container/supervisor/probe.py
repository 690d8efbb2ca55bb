"""Asks the head's server, on a thread, first for a real answer and then for signs of progress."""

import threading
import time

from sparkserve.base.findings import Finding, error
from sparkserve.container.supervisor.client import Client, Counters, NoAnswer
from sparkserve.container.supervisor.job import Job
from sparkserve.container.supervisor.rehearsal import Rehearsal

_REQUEST_TIMEOUT = 30.0
_FAILURES_IN_A_ROW = 3
_READ_THE_LOG = "`sparkserve logs` shows what the engine said."


class Probe:
    """Asks the server for signs of life, on a thread.

    The thread only writes the public attributes, and the supervisor's loop only reads them.
    """

    def __init__(self, job: Job, rehearsal: Rehearsal | None = None) -> None:
        self.models: list[str] = []
        """Set once a completion has come back, and the warm-up requests too."""
        self.problem: Finding | None = None
        self.stepped_at = 0.0
        """When the engine's loop was last seen to turn."""
        self.advanced_at = 0.0
        """When tokens last moved, or the engine answered with no request waiting on it."""
        self._client = Client(job)
        self._title = job.engine.title
        self._rehearsal = rehearsal
        self._tunables = job.tunables
        self._counters: Counters | None = None
        self._forward_probe_works = True
        self._failures = 0
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="probe", daemon=True).start()

    @property
    def route(self) -> str:
        """Where the model answered, once `models` is set."""
        return self._client.route

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        pause = 0.0
        while not self.problem and not self._closed.wait(pause):
            try:
                answered = self._check() if self.models else self._first_answer()
            except NoAnswer:
                answered = False  # The supervisor's loop judges silence, by the clock.
            pause = self._tunables.probe_interval if answered else min(0.2, self._tunables.probe_interval)

    def _first_answer(self) -> bool:
        listing = self._client.request("/v1/models", _REQUEST_TIMEOUT)
        models = [str(model["id"]) for model in listing.get("data") or ()]
        refusal = self._client.complete(models[0], self._tunables.boot_timeout) if models else listing
        if refusal:
            self._count_failure("no-first-answer", f"{self._title} started, but a completion gave {refusal}")
            return False
        if self._rehearsal:
            context = listing.get("data")[0].get("max_model_len")
            self.problem = self._rehearsal.run(self._client, models[0], context, self._closed)
            if self.problem:
                return False
        self._failures = 0
        self.stepped_at = self.advanced_at = time.monotonic()
        self.models = models
        return True

    def _check(self) -> bool:
        before, self._counters = self._counters, self._client.counters(_REQUEST_TIMEOUT)
        if before and before.work != self._counters.work:
            self._failures = 0
            self.stepped_at = self.advanced_at = time.monotonic()
            return True
        busy = self._counters.requests > 0
        if not self._forward_probe_works:
            return busy or self._complete()
        # The engine answers this between two steps. An idle one first runs a forward pass on every rank.
        wait = self._tunables.probe_interval
        reply = self._client.request(f"/health_generate?timeout_s={wait:g}", wait + _REQUEST_TIMEOUT)
        reason = reply.get("reason")
        if reply.status == 200 or reason == "sleeping":
            self._failures = 0
            self.stepped_at = time.monotonic()
            if not busy or reason == "sleeping":
                self.advanced_at = self.stepped_at
            return True
        if reason == "engine_dead":
            self.problem = error("engine-dead", "vLLM reports that its engine has died", _READ_THE_LOG)
        elif reason != "probe_timeout" and self._complete():
            # The model runs although the forward probe does not, so completions take its place.
            self._forward_probe_works = False
        return False

    def _complete(self) -> bool:
        refusal = self._client.complete(self.models[0], _REQUEST_TIMEOUT)
        if refusal is None:
            self._failures = 0
            self._counters = self._client.counters(_REQUEST_TIMEOUT)
            self.stepped_at = self.advanced_at = time.monotonic()
        elif refusal.status != 429:
            self._count_failure("completions-fail", f"{self._title} no longer completes anything: {refusal}")
        return refusal is None

    def _count_failure(self, code: str, message: str) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_IN_A_ROW:
            self.problem = error(code, message, _READ_THE_LOG)
        else:
            self._closed.wait(min(2, self._tunables.probe_interval))
