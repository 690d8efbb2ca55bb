"""Cuts the drafter of a pruned checkpoint to its most used experts. Needs neither torch nor vLLM.

The choice is 0xSero's, from the rankings that he ships with the checkpoint. Nothing is trained.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sparkserve.weights.headers import CheckpointError, read_json
from sparkserve_mods.deepseek_v4.layout import Entries, Expected

COUNT_KEY = "dspark_n_routed_experts"
"""In the target's configuration, where a recipe puts it with --hf-overrides: how many experts to keep."""

_PLANS = "REAP_K*_PLAN.json"
_CATEGORIES = ("agentic_tool_trajectory", "tool_calling")
_FROM_EACH_CATEGORY = 32
_GATE = (".ffn.gate.weight", ".ffn.gate.bias", ".ffn.gate.bias_vl")


def choose_experts(folder: Path, stored: int, wanted: int) -> tuple[int, ...]:
    """The checkpoint's numbers of the `wanted` experts, ascending. Raises `CheckpointError`."""
    plans = sorted(folder.glob(_PLANS))
    if len(plans) != 1:
        problem = f"has {len(plans)} files named {_PLANS}; {COUNT_KEY} needs one, to choose the experts by"
        raise CheckpointError(folder, problem)
    plan: Any = read_json(plans[0])
    try:
        maps = plan["keep_maps"]
        categories, layer = maps["structured_ranked_by_category"], str(maps["mtp_keep_from_layer"])
        best = [expert for name in _CATEGORIES for expert in categories[name][layer][:_FROM_EACH_CATEGORY]]
        # The rankings number the experts as they were before the pruning.
        numbers = {original: number for number, original in enumerate(sorted(maps["mtp_keep"]))}
        ranked = dict.fromkeys(
            numbers[expert] for expert in (*best, *maps["mtp_ranked"]) if expert in numbers
        )
    except (KeyError, TypeError) as problem:
        raise CheckpointError(plans[0], f"lacks the drafter's rankings ({problem!r})") from None
    if len(numbers) != stored:
        raise CheckpointError(plans[0], f"is of a drafter with {len(numbers)} experts; this one has {stored}")
    if len(ranked) < wanted:
        raise CheckpointError(plans[0], f"ranks {len(ranked)} of the drafter's experts; {wanted} are wanted")
    return tuple(sorted(list(ranked)[:wanted]))


def cut(entries: Iterable[tuple[str, Expected]], kept: Sequence[int]) -> Entries:
    """The same tensors, with the kept experts numbered from 0, and only their rows of each gate."""
    numbers = {expert: number for number, expert in enumerate(kept)}
    for name, expected in entries:
        if name.endswith(_GATE):
            yield name, expected._replace(rows=tuple(kept))
        elif (slot := expected.slot) is None or not slot.within:
            yield name, expected
        elif slot.within[0] in numbers:
            within = (numbers[slot.within[0]], *slot.within[1:])
            yield name, expected._replace(slot=slot._replace(within=within))
        else:
            yield name, expected._replace(slot=None, rows=())
