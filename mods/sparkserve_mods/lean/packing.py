"""Puts rounded weights into the order in which the kernel reads them. csrc/dense.cu describes it."""

import torch
from torch import Tensor

from sparkserve_mods.lean.rounding import ROTATED_INPUTS, Rounded

STRIP = 32
STEP = ROTATED_INPUTS
_HIGH_BITS = 4


def pack_codes(rounded: Rounded) -> Tensor:
    """uint8 `[strips, steps, bits, 512]`."""
    outputs, inputs = rounded.codes.shape
    # The axes: strip, output r, g, step, t, pair, half.
    codes = rounded.codes.view(outputs // STRIP, 4, 8, inputs // STEP, 4, 16, 2)
    low_bits = rounded.bits - _HIGH_BITS
    planes = [_plane(codes >> low_bits, _HIGH_BITS)]
    if low_bits:
        planes.append(_plane(codes & (1 << low_bits) - 1, low_bits))
    return torch.cat(planes, 2)


def pack_grids(rounded: Rounded) -> Tensor:
    """uint8 `[strips, steps, g, groups of a step, output r, 2]`: the scale, then the zero."""
    outputs, inputs = rounded.codes.shape
    grids = torch.stack([rounded.scales, rounded.zeros], -1)
    return grids.view(outputs // STRIP, 4, 8, inputs // STEP, -1, 2).permute(0, 3, 2, 4, 1, 5).contiguous()


def _plane(fields: Tensor, width: int) -> Tensor:
    """Join fields of `width` bits into bytes, as `width` vectors of 16 bytes for each lane."""
    # The pairs divide into: vector, byte of a half, field of a byte.
    split = fields.unflatten(5, (width, 2, 8 // width))
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=fields.device)
    joined = (split << shifts[:, None]).sum(7, dtype=torch.uint8)
    return joined.permute(0, 3, 5, 2, 4, 1, 7, 6).flatten(3)
