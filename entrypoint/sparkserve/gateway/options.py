"""What a gateway was asked to do, and the limits that every gateway has."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_BODY_BYTES = 64 << 20
MAX_OPEN_REQUESTS = 512
"""Those that wait for a model, and those in flight."""
UPLOAD_SECONDS = 300
KEEP_ALIVE_SECONDS = 5.0
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 60, 1800
"""After a failed start, requests get its cause without a new try. Each further failure doubles the pause."""


@dataclass(frozen=True)
class Options:
    address: str
    port: int
    key: str | None = field(repr=False)
    recipes: Mapping[str, str | None]
    """By name: what `run` takes to start it. None for a server that runs, but whose recipe is not at hand."""
    kept: frozenset[str] = frozenset()
    aliases: tuple[tuple[str, str], ...] = ()
    """Shell-style patterns, each with its recipe's name. The first that fits wins."""
    idle_seconds: float | None = None
    memory_bytes: int | None = None
    """What all models together may take. None means the machine's memory, less the host's reserve."""
    reserve_bytes: int = 0
