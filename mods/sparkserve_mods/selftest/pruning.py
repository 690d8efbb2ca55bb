"""A random pruning plan, like the one in the checkpoint of 216 experts. Needs no torch."""

import random
from typing import Any

_UNPRUNED, _FROM_A_CATEGORY = 256, 32


def pruning_plan(stored: int, wanted: int) -> tuple[list[int], dict[str, Any]]:
    """Some experts, and a plan of rankings by which the pruned checkpoint's author would keep those.

    The two categories overlap and name pruned experts, and the general ranking must fill up what they leave.
    """
    shuffled = random.Random(0).sample(range(_UNPRUNED), _UNPRUNED)
    chosen, spare, pruned = shuffled[:wanted], shuffled[wanted:stored], shuffled[stored:]
    survivors, eighth = sorted(chosen + spare), min(wanted, 2 * _FROM_A_CATEGORY) // 8

    def category(best: list[int]) -> dict[str, list[int]]:
        return {"42": [*pruned[: _FROM_A_CATEGORY - len(best)], *best, *spare], "0": spare}

    rankings = {
        "agentic_tool_trajectory": category(chosen[: 3 * eighth]),
        "tool_calling": category(chosen[2 * eighth : 5 * eighth]),
    }
    maps = {
        "mtp_keep": survivors,
        "mtp_keep_from_layer": 42,
        "mtp_ranked": [*pruned, *chosen[4 * eighth :], *spare, *chosen[: 4 * eighth]],
        "structured_ranked_by_category": rankings,
    }
    return sorted(map(survivors.index, chosen)), {"keep_maps": maps}
