"""Lend the listed models to requests, and start and stop them as needed.

One model boots at a time, in the order in which they were asked for. A model that must make room takes no new
request, finishes those that it has, and is then stopped. So a steady stream for one cannot starve another.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import aiohttp

from sparkserve.base.findings import Finding, Refusal, error, os_error, refuse
from sparkserve.container.supervisor.memory import host_memory
from sparkserve.gateway.launcher import BY_REQUEST, Launcher
from sparkserve.gateway.lookout import Lookout
from sparkserve.gateway.model import Failure, Model
from sparkserve.gateway.options import FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, Options
from sparkserve.gateway.room import Tenant, to_stop
from sparkserve.host.history import running_launch
from sparkserve.host.servers import Server, list_servers
from sparkserve.models.footprint import node_bytes
from sparkserve.plan.launch import Launch
from sparkserve.settings.general import Settings
from sparkserve.watch.endpoint import Endpoint

log = logging.getLogger(__name__)

_POLL = 0.1
_ROUND_SECONDS = 2.0
_USUAL_PORT = Settings.model_fields["PORT"].default
_NO_FAULT_OF_THE_MODEL = ("cancelled", "no-room", "not-startable")
"""Refusals that cost nothing to meet again, and so earn no pause."""
_CANCELLED = error("cancelled", "the start was cancelled", "Ask for the model again.")


class Pool:
    def __init__(
        self, models: Sequence[Model], options: Options, launcher: Launcher, session: aiohttp.ClientSession
    ) -> None:
        self.models = {model.name: model for model in models}
        self.lookout = Lookout(models, session)
        self.launcher = launcher
        self._options = options
        self._turn = asyncio.Lock()

    @contextmanager
    def lease(self, model: Model) -> Iterator[asyncio.Future[Endpoint]]:
        """Yield the model's endpoint, or its refusal, as a future. Once granted, it is not stopped."""
        grant: asyncio.Future[Endpoint] = asyncio.get_running_loop().create_future()
        model.waiting.add(grant)
        try:
            if model.takes_requests:
                self._grant(model)
            elif model.failure and model.failure.seconds_left and not (model.starting or model.is_changing):
                self._turn_away(model, model.failure.findings)
            else:
                self._begin_start(model)
            yield grant
        finally:
            model.waiting.discard(grant)
            if not grant.cancel() and not grant.cancelled() and grant.exception() is None:
                model.in_flight -= 1
                model.last_used = time.monotonic()

    def start(self, model: Model) -> None:
        """Start a model although no request waits, and whatever became of its last start."""
        if not model.takes_requests:
            model.asked_for = True
            self._begin_start(model)

    def stop(self, model: Model, why: str) -> asyncio.Task[None]:
        """Stop a model once its requests have ended, or cancel its start."""
        if model.starting and not model.endpoint:
            model.starting.cancel(BY_REQUEST)
        model.stopping = model.stopping or asyncio.create_task(self._stop(model, why))
        return model.stopping

    async def tend(self) -> None:
        """Start the kept models. Then, for ever, look at all of them and stop those that are idle."""
        for model in self.models.values():
            if model.kept:
                self.start(model)
        limit = self._options.idle_seconds
        while True:
            try:
                await self.lookout.make_round()
            except (Refusal, OSError) as problem:
                log.warning("Cannot look at the servers: %s", problem)
            for model in self.models.values():
                idle = time.monotonic() - model.last_used
                if (
                    limit
                    and idle > limit
                    and model.may_be_stopped
                    and model.takes_requests
                    and not model.is_busy
                ):
                    self.stop(model, f"it has been idle for {idle:.0f} s")
            await asyncio.sleep(_ROUND_SECONDS)

    def _grant(self, model: Model) -> None:
        assert model.endpoint
        for grant in model.waiting:
            if not grant.done():
                grant.set_result(model.endpoint)
                model.in_flight += 1
        model.waiting.clear()
        model.last_used, model.failure = time.monotonic(), None

    def _turn_away(self, model: Model, findings: Sequence[Finding]) -> None:
        for grant in model.waiting:
            if not grant.done():
                grant.set_exception(Refusal(*findings))
        model.waiting.clear()

    def _begin_start(self, model: Model) -> None:
        if model.starting is None:
            model.starting = asyncio.create_task(self._start(model))
            model.starting.add_done_callback(lambda task: self._end_start(model, task))

    def _end_start(self, model: Model, task: asyncio.Task[None]) -> None:
        model.starting, model.asked_for, model.step = None, False, ""
        if task.cancelled():
            self._turn_away(model, [_CANCELLED])
        elif problem := task.exception():
            self._note_failure(model, _findings_of(problem))
        elif model.waiting:  # they came while it was ending
            self._begin_start(model)

    def _note_failure(self, model: Model, findings: Sequence[Finding]) -> None:
        pause = min(
            max(model.failure.pause * 2 if model.failure else 0, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS
        )
        harmless = any(finding.code in _NO_FAULT_OF_THE_MODEL for finding in findings)
        model.failure = Failure(findings, 0 if harmless else pause)
        log.warning("%s did not start:\n%s", model.name, Refusal(*findings))
        self._turn_away(model, findings)

    async def _start(self, model: Model) -> None:
        """See that the model serves, for as long as anybody wants it to, and hand it to those who wait."""
        while model.waiting or model.asked_for:
            await self.lookout.refresh()
            if model.takes_requests:
                return self._grant(model)
            if model.endpoint or model.stopping or model.is_changing:
                await asyncio.sleep(_POLL)
            elif model.failure and model.failure.seconds_left and not model.asked_for:
                return self._turn_away(model, model.failure.findings)  # nobody else has started it after all
            elif await self._boot(model):
                return None
        return None

    async def _boot(self, model: Model) -> bool:
        """Boot a stopped model, and return whether that was still needed when its turn came."""
        if model.reference is None:
            message = f"{model.name} has stopped, and the gateway does not know its recipe's file"
            raise refuse("not-startable", message, "Start the gateway with that file among its recipes.")
        launch = (await asyncio.to_thread(self.launcher.plan, model.reference)).accepted()
        model.recipe, model.argv = launch.recipe, launch.nodes[0].argv
        # All that can be done beside the running models is done before any of them is stopped.
        await self.launcher.fetch(model.name, model.reference)
        model.step = "waiting for another model's start"
        async with self._turn:
            if not await self._make_room(model, launch):
                return False
            model.step = "checking this machine"
            port = self._port_for(launch)
            log.info("Starting %s on port %d.", model.name, port)
            try:
                await self.launcher.start(model.name, model.reference, port)
            finally:
                await self.lookout.refresh()  # or a failed one would seem to be starting still
            if model.endpoint is None:
                raise refuse(
                    "stopped", f"{model.name} stopped just after its start", "See `sparkserve logs`."
                )
            log.info("%s is ready.", model.name)
            if model.takes_requests:  # within the turn, so that the next start finds it busy
                self._grant(model)
        return True

    async def _make_room(self, model: Model, launch: Launch) -> bool:
        """Stop what must go. Returns False if the start has become needless meanwhile."""
        total = host_memory()[1]
        need = await asyncio.to_thread(node_bytes, launch, total)
        budget = self._options.memory_bytes or total - self._options.reserve_bytes
        try:
            while True:
                await self.lookout.refresh()
                await self.lookout.measure()
                sizes = await asyncio.to_thread(self._sizes, total)
                if not (model.waiting or model.asked_for) or model.endpoint or model.is_changing:
                    return False
                tenants = [self._tenant(name, size) for name, size in sizes.items()]
                free = host_memory()[0] - self._options.reserve_bytes
                # One that is booting or stopping will soon be something that can be judged.
                unsettled = [each for each in self.models.values() if each.stopping or each.is_changing]
                names = [] if unsettled else to_stop(model.name, need, tenants, budget, free)
                for each in self.models.values():
                    each.draining = each.name in names
                awaited = unsettled or [self.models[name] for name in names if self.models[name].is_busy]
                if not awaited:
                    model.step = f"stopping {', '.join(names)} to make room"
                    stops = [self.stop(self.models[name], f"{model.name} needs its memory") for name in names]
                    await asyncio.shield(asyncio.gather(*stops))
                    if left := [name for name in names if self.models[name].endpoint]:
                        message = f"{', '.join(left)} could not be stopped to make room for {model.name}"
                        raise refuse("stop-failed", message, "The gateway's log says why.")
                    return True
                model.step = f"waiting for {', '.join(each.name for each in awaited)}"
                await asyncio.sleep(3 * _POLL)
        finally:
            for each in self.models.values():
                each.draining = False

    def _sizes(self, total: int) -> dict[str, int | None]:
        """Estimate the memory of every server on this machine that holds any, listed or not."""

        def size_of(server: Server) -> int | None:
            launch, model = running_launch(server), self.models.get(server.name)
            if launch is None and model and model.reference:  # as under plain Compose
                launch = self.launcher.plan(model.reference).launch
            return node_bytes(launch, total) if launch else None

        holding = (
            each for each in list_servers() if each.running and each.state and each.state.status != "failed"
        )
        return {server.name: size_of(server) for server in holding}

    def _tenant(self, name: str, size: int | None) -> Tenant:
        if (model := self.models.get(name)) is None:
            return Tenant(name, size, may_be_stopped=False)
        return Tenant(name, size, model.may_be_stopped, model.is_busy, model.draining, model.last_used)

    def _port_for(self, launch: Launch) -> int:
        """Choose the recipe's own port if it has one, or else the first free one above the gateway's."""
        own = [launch.port] if launch.port not in (self._options.port, _USUAL_PORT) else []
        for port in (*own, *range(self._options.port + 1, 65536)):
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
        raise refuse("port-in-use", "no port above the gateway's is free", "Give the gateway a lower --port.")

    async def _stop(self, model: Model, why: str) -> None:
        try:
            while model.in_flight:
                await asyncio.sleep(_POLL)
            log.info("Stopping %s: %s.", model.name, why)
            await self.launcher.stop(model.name)
            await self.lookout.refresh()
            model.failure = None
        except (Refusal, OSError) as problem:
            log.warning("%s could not be stopped: %s", model.name, problem)
        finally:
            model.stopping = None


def _findings_of(problem: BaseException) -> Sequence[Finding]:
    if isinstance(problem, Refusal):
        return problem.findings
    if isinstance(problem, OSError):
        return [os_error(problem)]
    log.error("A start ended in a fault of the gateway's own.", exc_info=problem)
    message = f"the gateway has a fault of its own: {type(problem).__name__}"
    return [error("internal-error", message, "Please report this, with the gateway's log.")]
