"""Which weights a recipe needs, and how much memory they may take."""

import os
from collections.abc import Sequence
from dataclasses import replace

from sparkserve.plan.launch import flag_value, json_flag
from sparkserve.plan.sizes import ENGRAM, SPECULATION, on_disk_bytes
from sparkserve.recipes import schema
from sparkserve.weights.source import Weights


def _source(weights: schema.Weights, revision: str | None = None) -> Weights:
    size = round(weights.size_gb * 1e9) if weights.size_gb else None
    return Weights(
        weights.repo,
        revision or weights.revision,
        size,
        tuple(weights.exclude),
        weights.tensors or "",
        weights.optional,
    )


def weights_of(recipe: schema.Recipe, argv: Sequence[str] = ()) -> list[Weights]:
    """What must be downloaded. A planned `argv` may name a local folder or another revision for the model."""
    local = (argv[2] if argv else recipe.model.repo).startswith("/")
    wanted = (
        [] if local or not recipe.model.download else [_source(recipe.model, flag_value(argv, "--revision"))]
    )
    drafter = recipe.drafter
    if not (drafter and drafter.download) or drafter.repo.startswith("/"):
        return wanted
    if not (drafter.optional and argv) or json_flag(argv, SPECULATION).get("model") == drafter.repo:
        # Nodes that each decided for themselves might disagree.
        wanted.append(replace(_source(drafter), optional=drafter.optional and "--nnodes" not in argv))
    return wanted


def memory_budget(recipe: schema.Recipe, argv: Sequence[str], nodes: int) -> int | None:
    """The bytes of checkpoint that the nodes can take: their memory share, plus what stays on disk."""
    share = flag_value(argv, "--gpu-memory-utilization")
    # A patched vLLM may keep Engram tables on disk in its own way.
    unknown = recipe.needs_container and (nodes > 1 or ENGRAM in argv)
    if recipe.device == "cpu" or share is None or unknown:
        return None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return round(float(share) * memory * nodes) + on_disk_bytes(recipe, json_flag(argv, ENGRAM))
