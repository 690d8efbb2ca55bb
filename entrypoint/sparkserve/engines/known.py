"""Find an engine by its name, or by a planned command."""

from collections.abc import Sequence

from sparkserve.engines.kind import EngineKind
from sparkserve.engines.sglang import SGLANG
from sparkserve.engines.vllm import VLLM

ENGINES: dict[str, EngineKind] = {engine.name: engine for engine in (VLLM, SGLANG)}


def engine_of(argv: Sequence[str]) -> EngineKind:
    """Return the engine of a planned command. An image's own command starts vLLM."""
    return ENGINES.get(argv[0], VLLM) if argv else VLLM
