"""The interface of an engine. The rest of sparkserve names flags and metrics as vLLM does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

EngineName = Literal["vllm", "sglang"]


@dataclass(frozen=True)
class Metric:
    """The samples of this name whose label `mode` is one of `modes`, or all of them."""

    name: str
    modes: tuple[str, ...] = ()


@dataclass(frozen=True)
class BootLog:
    """The words by which the supervisor follows a boot."""

    phases: Mapping[str, str]
    """By a line's words: the phase that begins there."""
    loaded: str
    """The weights are in memory."""
    doomed: tuple[str, ...]
    """The boot has failed, even if the engine does not exit."""


@dataclass(frozen=True, kw_only=True)
class EngineKind:
    name: EngineName
    """In a recipe's `engine`, and the first word of a planned command: `NAME serve MODEL FLAGS...`."""
    title: str
    flag_names: Mapping[str, str]
    """Its own name for each of vLLM's flags that it spells otherwise."""
    unlimited: str
    """The size flag that takes -1."""
    switches: Sequence[str]
    """Flags that every command gets."""
    default_env: Mapping[str, str]
    meeting_flags: Sequence[str]
    """Where the ranks meet, by `{host}` and `{port}`. `{address}` is the host as it stands before a port."""
    worker_flags: Sequence[str]
    port_offset: int
    """The ranks meet this far above MASTER_PORT. The supervisors meet one above it."""
    module: str | None
    """The module of ours that runs a planned command. None where the command runs as it is."""
    takes_warm_up: bool
    """Whether the supervisor's warm-up requests are written for it."""
    log: BootLog
    metrics: Mapping[str, Metric]
    """Its own metric for each of vLLM's that it has otherwise."""

    def flag(self, name: str) -> str:
        """Spell one of vLLM's flags as this engine does."""
        return self.flag_names.get(name, name)

    def ports(self, master_port: int) -> list[int]:
        """The head's ports at which the ranks and their supervisors meet."""
        return sorted({master_port + self.port_offset, master_port + 1})

    def rank_flags(self, rank: int, nodes: int, host: str, master_port: int) -> list[str]:
        """The flags that give one node its place among several."""
        address = f"[{host}]" if ":" in host else host
        meeting = {"host": host, "address": address, "port": master_port + self.port_offset}
        words = [word.format(**meeting) for word in self.meeting_flags]
        return [
            "--nnodes",
            str(nodes),
            "--node-rank",
            str(rank),
            *words,
            *(self.worker_flags if rank else ()),
        ]

    def command(self, argv: Sequence[str], python: str) -> Sequence[str]:
        """What runs for a planned command. `python` is the one that has the engine."""
        return [python, "-m", self.module, *argv[2:]] if self.module else argv
