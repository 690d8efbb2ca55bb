"""Keep measuring this machine's servers, for a terminal."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import aiohttp

from sparkserve.base.findings import Finding, Refusal
from sparkserve.host.cluster.ssh import on_all
from sparkserve.host.servers import Server
from sparkserve.watch.endpoint import Endpoint, endpoint_of, take_reading
from sparkserve.watch.figures import Figures, Reading, figures_between
from sparkserve.watch.nodes import NodeMemory, memory_of

_READINGS = 6
"""A rate is taken over at most this many. vLLM counts a whole prompt at its first token."""
_WINDOW_WHEN_BUSY, _WINDOW_WHEN_IDLE = 1.0, 0.1


@dataclass(frozen=True)
class Activity:
    """What one server is doing."""

    server: Server
    figures: Figures | None
    """None unless it is ready and gave its metrics."""
    nodes: Sequence[NodeMemory]
    findings: Sequence[Finding]
    """Warnings, about what could not be measured."""

    @property
    def model(self) -> str | None:
        state, record = self.server.state, self.server.record
        return state.models[0] if state and state.models else record.recipe.model.repo if record else None

    def as_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "figures": asdict(self.figures) if self.figures else None,
            "memory": [asdict(node) for node in self.nodes],
        }


class Meter:
    """Remembers the last few readings of each server, so that each look can give rates."""

    def __init__(self) -> None:
        self._readings: dict[Endpoint, deque[Reading]] = {}

    def look(self, servers: Sequence[Server]) -> list[Activity]:
        """Measure these servers. One that is new is read twice, up to a second apart."""
        endpoints = [endpoint_of(server) for server in servers]
        ready = [endpoint for endpoint in endpoints if endpoint]
        self._readings = {each: self._readings.get(each, deque(maxlen=_READINGS)) for each in ready}
        problems = self._read(ready)
        if new := [each for each in ready if len(self._readings[each]) == 1]:
            busy = any(self._readings[each][0].busy for each in new)
            time.sleep(_WINDOW_WHEN_BUSY if busy else _WINDOW_WHEN_IDLE)
            problems |= self._read(new)
        memories = on_all(lambda server: memory_of(server) if server.running else ([], []), servers)
        found = []
        for server, endpoint, (nodes, unasked) in zip(servers, endpoints, memories, strict=True):
            readings = self._readings[endpoint] if endpoint else ()
            figures = figures_between(readings[0], readings[-1]) if readings else None
            findings = [*problems.get(server.name, ()), *unasked]
            found.append(Activity(server, figures, nodes, [replace(f, level="warning") for f in findings]))
        return found

    def _read(self, endpoints: Sequence[Endpoint]) -> dict[str, Sequence[Finding]]:
        problems: dict[str, Sequence[Finding]] = {}

        async def read_one(session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
            try:
                self._readings[endpoint].append(await take_reading(session, endpoint))
            except Refusal as refusal:
                self._readings[endpoint].clear()
                problems[endpoint.name] = refusal.findings

        async def read_all() -> None:
            async with aiohttp.ClientSession() as session:
                await asyncio.gather(*(read_one(session, endpoint) for endpoint in endpoints))

        if endpoints:
            asyncio.run(read_all())
        return problems
