"""What the supervisor is asked to run, and how a run of it can end."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sparkserve.base.console import Notify
from sparkserve.base.findings import Finding
from sparkserve.container.supervisor.shapes import Limits
from sparkserve.engines.kind import EngineKind
from sparkserve.engines.known import engine_of
from sparkserve.settings.supervision import Supervision

Prepare = Callable[[Notify], Mapping[str, str]]
"""Runs once, in a forked child, before the first boot. Returns more environment or raises `Refusal`."""


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: str
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    state_dir: Path
    bind_address: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    secrets: Sequence[str] = field(default=(), repr=False)
    launch_id: str = ""
    """Names one start by the launcher, and is the same on every node."""
    rank: int = 0
    nodes: int = 1
    master_address: str = "127.0.0.1"
    master_port: int = 29501
    tunables: Supervision = field(default_factory=Supervision)
    """The supervisor's own settings: its timeouts, restarts and memory limits."""
    hold: bool = False
    """Stay alive and unhealthy after giving up, so that a restart policy cannot make a loop of it."""
    prepare: Prepare | None = None
    memory_check: Literal["off", "refuse", "fit"] = "off"
    """Before each boot, `refuse` weights that do not fit the free memory, or also `fit` the share to it."""
    warm_up: Limits | None = None
    """With these, the head sends warm-up requests before it reports ready."""
    python: str = "python3"
    """The engine's own, for an engine that starts through a module of ours."""

    @property
    def engine(self) -> EngineKind:
        return engine_of(self.argv)

    @property
    def peer_port(self) -> int:
        """Where the head's supervisor listens for the other ranks' supervisors."""
        return self.master_port + 1

    @property
    def fingerprint(self) -> str:
        """A hash of this start.

        It stays the same when Docker restarts the container, and changes when the user starts anew.
        """
        return hashlib.sha256(json.dumps([self.launch_id, *self.argv]).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Failure:
    findings: tuple[Finding, ...]
    kind: Literal["plain", "transient", "link", "final"] = "plain"
    """A `plain` failure ends in a restart only if the server had answered. A `transient` one is worth another
    boot even if it had not, and so is a lost `link`. After a `final` one, a boot could harm the host."""
    secondary: bool = False
    """A failure on another rank could have caused this one."""


# Earlier names.
Progress = Notify
