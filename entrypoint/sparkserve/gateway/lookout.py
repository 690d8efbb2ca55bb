"""Keep the gateway's picture of its models true, whoever starts and stops them."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import aiohttp

from sparkserve.base.findings import Refusal
from sparkserve.container.supervisor.memory import host_memory
from sparkserve.gateway.model import PLOT_POINTS, Model
from sparkserve.host.servers import Server, is_starting, look_up
from sparkserve.watch.endpoint import Endpoint, endpoint_of, take_reading
from sparkserve.watch.figures import figures_between


class Lookout:
    def __init__(self, models: Sequence[Model], session: aiohttp.ClientSession) -> None:
        self.free_memory: deque[tuple[float, int]] = deque(maxlen=PLOT_POINTS)
        self._models = models
        self._session = session
        self._looking = asyncio.Lock()  # so that an older look never overwrites a newer one

    async def refresh(self) -> None:
        """Read each model's state folder. This is all that adopting a server takes."""
        async with self._looking:
            sightings = await asyncio.to_thread(lambda: [_look_at(model) for model in self._models])
            for model, (server, endpoint, has_launcher) in zip(self._models, sightings, strict=True):
                if endpoint != model.endpoint:
                    model.readings.clear()
                    model.last_used, model.unmeasured = time.monotonic(), ()
                model.server, model.endpoint, model.has_launcher = server, endpoint, has_launcher
                if endpoint and server.record:
                    model.recipe, model.argv, model.failure = server.record.recipe, server.record.argv, None

    async def measure(self) -> None:
        """Read the metrics of each model that is ready."""
        await asyncio.gather(*(self._measure(model) for model in self._models))

    async def make_round(self) -> None:
        """Look and measure, and add a point to each plot."""
        await self.refresh()
        await self.measure()
        now = time.time()
        self.free_memory.append((now, host_memory()[0]))
        for model in self._models:
            if len(readings := model.readings) > 1:
                model.plot.append((now, figures_between(readings[0], readings[-1])))
                # Requests to its own port count as use. One busy reading may be the supervisor's probe.
                if readings[-1].busy and readings[-2].busy:
                    model.last_used = time.monotonic()

    async def _measure(self, model: Model) -> None:
        if (endpoint := model.endpoint) is None:
            return
        try:
            reading = await take_reading(self._session, endpoint)
        except Refusal as refusal:
            model.readings.clear()
            model.unmeasured = [replace(finding, level="warning") for finding in refusal.findings]
        else:
            if model.endpoint == endpoint:
                model.readings.append(reading)
                model.unmeasured = ()


def _look_at(model: Model) -> tuple[Server, Endpoint | None, bool]:
    has_launcher, server = is_starting(model.name), look_up(model.name)
    before, now = model.server.state, server.state
    same = (
        before
        and now
        and now.healthy
        and (now.launch_id, now.status_since) == (before.launch_id, before.status_since)
    )
    return server, model.endpoint if same and model.endpoint else endpoint_of(server), has_launcher
