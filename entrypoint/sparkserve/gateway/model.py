"""One listed recipe, as the gateway knows it at this moment."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

from sparkserve.base.findings import Finding
from sparkserve.gateway.launcher import launcher_output
from sparkserve.gateway.record import ListedModel
from sparkserve.host.servers import Server
from sparkserve.plan.launch import flag_values
from sparkserve.protocol.state import describe
from sparkserve.recipes.schema import Recipe
from sparkserve.watch.endpoint import Endpoint, context_in
from sparkserve.watch.figures import Figures, Reading

Status = Literal["stopped", "starting", "ready", "draining", "stopping", "failed"]

PLOT_POINTS = 300


@dataclass(frozen=True)
class Failure:
    findings: Sequence[Finding]
    pause: float
    """Seconds for which no request makes the gateway try again."""
    at: float = field(default_factory=time.monotonic)

    @property
    def seconds_left(self) -> float:
        return max(self.at + self.pause - time.monotonic(), 0)


@dataclass(eq=False)
class Model:
    name: str
    reference: str | None
    """What `run` takes. None if the gateway could not start it again, and so never stops it by itself."""
    kept: bool
    recipe: Recipe
    argv: tuple[str, ...]
    """Of its last plan, or of the server that runs."""
    server: Server
    endpoint: Endpoint | None = None
    has_launcher: bool = False
    """Some launcher, ours or the user's, is at work on it."""
    in_flight: int = 0
    waiting: set[asyncio.Future[Endpoint]] = field(default_factory=set)
    last_used: float = field(default_factory=time.monotonic)
    starting: asyncio.Task[None] | None = None
    asked_for: bool = False
    """Its start goes on even if no request waits."""
    step: str = ""
    """What its start waits for, while that is not the launcher."""
    draining: bool = False
    """Another model needs its memory, so new requests wait."""
    stopping: asyncio.Task[None] | None = None
    failure: Failure | None = None
    readings: deque[Reading] = field(default_factory=lambda: deque(maxlen=3))
    plot: deque[tuple[float, Figures]] = field(default_factory=lambda: deque(maxlen=PLOT_POINTS))
    unmeasured: Sequence[Finding] = ()

    @property
    def takes_requests(self) -> bool:
        return self.endpoint is not None and not (self.draining or self.stopping)

    @property
    def is_changing(self) -> bool:
        """A launcher or its supervisor is between two states, so that it is best to wait."""
        state = self.server.state
        between = bool(state and state.alive and state.status in ("starting", "restarting", "stopping"))
        return between or (self.has_launcher and self.endpoint is None)

    @property
    def may_be_stopped(self) -> bool:
        return self.endpoint is not None and self.reference is not None and not self.kept

    @property
    def is_busy(self) -> bool:
        """Tell whether it has requests, ours or those sent to its own port."""
        return self.in_flight > 0 or bool(self.readings and self.readings[-1].busy)

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.endpoint.models if self.endpoint else flag_values(self.argv, "--served-model-name")

    @property
    def status(self) -> Status:
        if self.stopping:
            return "stopping"
        if self.endpoint:
            return "draining" if self.draining else "ready"
        if self.starting or self.is_changing:
            return "starting"
        return "failed" if self.failure or self._has_given_up else "stopped"

    @property
    def _has_given_up(self) -> bool:
        return self.server.state is not None and self.server.state.status == "failed"

    @property
    def findings(self) -> Sequence[Finding]:
        if self.failure and not self.starting:
            return self.failure.findings
        state = self.server.state
        return [*(state.findings if state and (state.alive or self._has_given_up) else ()), *self.unmeasured]

    @property
    def progress(self) -> str:
        """One line about what is happening."""
        state = self.server.state
        if self.stopping:
            return "stopping" + (f", once {self.in_flight} requests have ended" if self.in_flight else "")
        if self.draining:
            return "finishing its requests, to make room for another model"
        if state and state.alive and state.status != "failed":
            return describe(state)
        if self.starting:
            return self.step or launcher_output(self.name).rstrip().rpartition("\n")[2][:200] or "preparing"
        return "preparing" if self.has_launcher else self.status

    def listed(self) -> ListedModel:
        return ListedModel.of(self.name, context_in(self.argv), self.recipe)


def model_named(wanted: str, models: Iterable[Model], aliases: Iterable[tuple[str, str]]) -> Model | None:
    """Find a model by its recipe's name, then by a name that it serves, then by an alias."""
    by_name = {model.name: model for model in models}
    if wanted in by_name:
        return by_name[wanted]
    if serving := [model for model in by_name.values() if wanted in model.served_names]:
        return min(serving, key=lambda model: model.endpoint is None)
    return next((by_name[name] for pattern, name in aliases if fnmatchcase(wanted, pattern)), None)
