"""The launch plan: exactly what runs on each node."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from sparkserve.base.entries import hide_tokens, redact, secrets_of, shown, shown_words
from sparkserve.base.findings import Finding, Refusal, has_errors
from sparkserve.engines.known import engine_of
from sparkserve.plan.container_options import ContainerOptions
from sparkserve.recipes.schema import Recipe
from sparkserve.settings.general import Settings
from sparkserve.settings.supervision import Supervision

LOCAL = "localhost"


@dataclass(frozen=True)
class NodePlan:
    rank: int
    address: str
    """As the user listed it, or `localhost`."""
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    command: tuple[str, ...] = ()
    """An image's own command, which runs in place of `argv`. That then only describes the server."""

    def as_json(self) -> dict[str, Any]:
        secrets = secrets_of(self.env)
        return {
            "rank": self.rank,
            "argv": shown_words(self.command or self.argv),
            "env": {
                hide_tokens(name): redact(shown(name, value), secrets) for name, value in self.env.items()
            },
        }


@dataclass(frozen=True)
class Launch:
    name: str
    recipe: Recipe
    settings: Settings
    supervision: Supervision
    nodes: tuple[NodePlan, ...]
    host: str
    """The address at which the head is reached."""
    port: int
    host_env: Mapping[str, str] = field(repr=False)
    """What the host's own work (mounts, downloads) goes by: the inherited variables under the user's."""
    listen: tuple[str, int]
    """Where vLLM itself listens: `host` and `port`, unless the container publishes ports."""
    container: ContainerOptions
    engine_id: str | None
    """Of the image with the recipe's wheels and mods, once the launcher has looked at it."""

    @property
    def url(self) -> str:
        """Where the head answers on its own machine."""
        return local_url(self.host, self.port)

    @property
    def api_key(self) -> str | None:
        return self.nodes[0].env.get("VLLM_API_KEY")


@dataclass(frozen=True)
class Plan:
    name: str
    launch: Launch | None
    """Present whenever a command could be assembled, even beside errors."""
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return self.launch is not None and not has_errors(self.findings)

    def accepted(self) -> Launch:
        """The launch, or a refusal with all the findings."""
        if self.launch is None or not self.ok:
            raise Refusal(*self.findings)
        return self.launch

    def as_json(self) -> dict[str, Any]:
        return {
            "recipe": self.name,
            "nodes": [node.as_json() for node in self.launch.nodes] if self.launch else [],
            "findings": [finding.as_json() for finding in self.findings],
        }


def local_host(address: str) -> str:
    """Where a server that listens on `address` is reached from its own machine."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)


def local_url(address: str, port: int) -> str:
    host = local_host(address)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def flag_values(argv: Sequence[str], name: str) -> tuple[str, ...]:
    """All the values of a flag in a planned command."""
    name = engine_of(argv).flag(name)
    if name not in argv:
        return (value,) if (value := flag_value(argv, name)) else ()
    return tuple(takewhile(lambda word: not word.startswith("--"), argv[argv.index(name) + 1 :]))


def flag_value(argv: Sequence[str], name: str) -> str | None:
    """A flag's first value in a planned command of any engine. `name` is vLLM's full name for it."""
    name = engine_of(argv).flag(name)
    for word, following in zip(argv, (*argv[1:], None), strict=False):
        if word == name:
            return following
        if word.startswith(f"{name}="):
            return word.partition("=")[2]
    return None


def meeting_point(argv: Sequence[str]) -> tuple[str, int] | None:
    """The head's address and MASTER_PORT in a planned command. None on one node."""
    if (host := flag_value(argv, "--master-addr")) is None:
        return None
    if (port := flag_value(argv, "--master-port")) is None:
        host, _, port = host.rpartition(":")
    return host.strip("[]"), int(port) - engine_of(argv).port_offset


def json_flag(argv: Sequence[str], name: str) -> dict[str, object]:
    """Read a flag whose value is a JSON object. It is empty if the command lacks it."""
    text = flag_value(argv, name) or ""
    return dict(json.loads(text)) if text.lstrip().startswith("{") else {}


def with_flag(argv: Sequence[str], name: str, value: str) -> list[str]:
    """A planned command in which this flag, added if need be, has this value."""
    name = engine_of(argv).flag(name)
    if name not in argv:
        return [*argv, name, value]
    at = argv.index(name) + 1
    return [*argv[:at], value, *argv[at + 1 :]]
