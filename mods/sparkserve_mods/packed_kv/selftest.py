"""Compares the kernels with the reference on this GPU, before any weight is read."""

from functools import cache

import torch

from sparkserve_mods.packed_kv.errors import PackedCacheError
from sparkserve_mods.packed_kv.formats import PAGE
from sparkserve_mods.packed_kv.layer import Shape
from sparkserve_mods.packed_kv.rehearsal import Rehearsal, Request

TOLERANCE = 0.03
"""Rounding to bfloat16 costs about 0.003, and leaving the cache unrounded would cost over 0.1."""


@cache
def check(shape: Shape, device: torch.device) -> float:
    """Prefill, verify drafts across a page's end, reject some and decode. Returns the worst relative error.

    These steps also compile every kernel that the layer can need.
    """
    blocks = shape.chosen_blocks + 3
    rehearsal = Rehearsal(shape, device, pages=blocks + 2, seats=2)
    long, short = Request(1, rehearsal.tokens(blocks * PAGE + 2)), Request(0, rehearsal.tokens(40))
    errors = [rehearsal.run({long: blocks * PAGE - 3, short: 30}), rehearsal.run({short: 4, long: 4}, 4)]
    long.computed -= 3
    long.tokens[long.computed :] = rehearsal.tokens(len(long.tokens) - long.computed)
    errors += [rehearsal.run({long: 1, short: 1}) for _ in range(4)]
    if max(errors) > TOLERANCE:
        raise PackedCacheError(
            f"the {shape.cache_type} kernels are {max(errors):.3g} off their reference on this GPU, and "
            f"{TOLERANCE} is allowed ({shape}). Serve with an fp8 cache, and send us `sparkserve report`."
        )
    return max(errors)
