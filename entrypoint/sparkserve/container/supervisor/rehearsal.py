"""Sends the warm-up requests, so that no user's request has to wait for a compiler."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from sparkserve.base.findings import Finding, error, warning
from sparkserve.container.supervisor.client import ROUTE_ABSENT, Client, NoAnswer
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.shapes import Limits, Request, Shape, generation_shapes, pooling_shapes
from sparkserve.protocol.state import duration

_NOTABLE_SECONDS = 5.0
_READ_THE_LOG = "`sparkserve logs` shows what the engine said."


class Rehearsal:
    """Sends the warm-up requests.

    `run` is for the probe's thread. BOOT_TIMEOUT bounds it, like the rest of the boot.
    """

    def __init__(self, limits: Limits, journal: Journal, timeout: float) -> None:
        self._limits = limits
        self._journal = journal
        self._timeout = timeout
        self._running: Shape | None = None

    @property
    def interrupted(self) -> Finding | None:
        """Names the request that was under way, for a boot that has failed."""
        if (shape := self._running) is None:
            return None
        return error(
            "warm-up-failed",
            f"the boot ended in the warm-up, at: {shape.name}",
            "A user's request of that kind would meet the same fault. To serve all the same, set "
            "WARM_UP_REQUESTS=0 in .env.",
        )

    def run(self, client: Client, model: str, context: int | None, closed: threading.Event) -> Finding | None:
        """Send each request, and return an error if the engine did not survive."""
        if context is None:
            message = "the warm-up is skipped: /v1/models does not give the model's max_model_len"
            self._journal.warn(warning("warm-up-skipped", message, "Expect the first requests to be slow."))
            return None
        shapes = list((pooling_shapes if client.pools else generation_shapes)(self._limits, context))
        began, served = time.monotonic(), 0
        for number, shape in enumerate(shapes, 1):
            if closed.is_set():
                return None
            self._running, sent = shape, time.monotonic()
            self._journal.enter("requests")
            self._journal.set_detail(f"{number} of {len(shapes)}: {shape.name}")
            with ThreadPoolExecutor(len(shape.requests), "warm-up") as pool:
                replies = list(pool.map(lambda request: self._send(client, model, request), shape.requests))
            refused, trouble = max(replies, key=lambda reply: (bool(reply[1]), not reply[0]))
            if not trouble:
                served += 1
                if (seconds := time.monotonic() - sent) > _NOTABLE_SECONDS:
                    self._journal.say(f"Warm-up: {shape.name} took {duration(seconds)}.")
            elif refused:
                self._journal.say(f"Warm-up: this server does not take {shape.name} ({trouble:.300}).")
            elif self._is_dead(client, model):
                return error("engine-dead", f"vLLM stopped answering: {trouble}", _READ_THE_LOG)
            else:
                message = f"the warm-up failed at {shape.name}, and the engine carried on: {trouble:.300}"
                self._journal.warn(warning("warm-up-error", message, _READ_THE_LOG))
        if self._is_dead(client, model):
            return error("engine-dead", "vLLM stopped answering after the warm-up", _READ_THE_LOG)
        self._running = None
        took = duration(time.monotonic() - began)
        self._journal.say(f"Warm-up: {served} of {len(shapes)} request shapes ran in {took}.")
        return None

    def _send(self, client: Client, model: str, request: Request) -> tuple[bool, str]:
        """Send one request.

        Returns whether the server refused it as such, and what went wrong, if anything did.
        """
        path, body = request
        try:
            reply = client.request(path, self._timeout, {"model": model, **body})
        except NoAnswer as problem:
            return False, f"no answer: {problem}"
        return reply.status < 500 or reply.status in ROUTE_ABSENT, "" if reply.status == 200 else str(reply)

    def _is_dead(self, client: Client, model: str) -> bool:
        try:
            return client.complete(model, self._timeout) is not None
        except NoAnswer:
            return True
