"""Rounds a matrix to 4, 6 or 8 bits a weight, without calibration data.

Each run of 128 inputs is rotated first, which spreads its outliers. Then each group of weights gets the
grid of evenly spaced levels, of several tried, that fits it best.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

ROTATED_INPUTS = 128
GROUPS = {4: 32, 6: 64, 8: 128}
"""By bits: how many weights share a scale and a zero, which take 16 bits together."""
SIGNS = 0xB3A1F06C_9D47E258_4C1B8E75_E2D9036A
"""Bit i says whether input i of a run is negated before the rotation, lest a constant row become a spike."""

_BYTE = 255
_ZERO_UNITS = 512
"""A zero is a place in the middle half of the grid, in this many parts of the whole."""
# Of each grid that is tried: how many levels of the group's range it leaves out, below and above.
_CLIPS = [(low, high) for low in (-0.1, 0.35) for high in (-0.1, 0.35)]


@dataclass(frozen=True)
class Rounded:
    """A rotated weight is `row_scale * scale * (code / 2**bits - 1/4 - zero / 512)`."""

    bits: int
    codes: Tensor
    """uint8 `[outputs, inputs]`."""
    scales: Tensor
    """uint8 `[outputs, groups]`."""
    zeros: Tensor
    """uint8 `[outputs, groups]`."""
    row_scales: Tensor
    """float32 `[outputs]`."""

    def matrix(self) -> Tensor:
        """The float32 matrix that these codes stand for, rotated back."""
        places = self.codes.unflatten(1, (-1, GROUPS[self.bits])).float() / 2**self.bits
        values = (places - _zero_places(self.zeros)[..., None]) * self.scales[..., None]
        rotated = values.flatten(1) * self.row_scales[:, None]
        return _hadamard(rotated) * _signs(rotated)


def round_matrix(weight: Tensor, bits: int) -> Rounded:
    """`weight` is `[outputs, inputs]`. Rows are independent, so a matrix may be rounded in parts."""
    levels, plain = 2**bits, weight.float()
    groups = _hadamard(plain * _signs(plain)).unflatten(1, (-1, GROUPS[bits]))
    spans, zero_places = _best_grids(groups, levels)

    row_scales = (spans.amax(1) / _BYTE).clamp(min=torch.finfo(torch.float32).tiny)
    scales = (spans / row_scales[:, None]).round().clamp(1, _BYTE)
    stored_spans = scales * row_scales[:, None]
    # The grid keeps its middle where the scale's own rounding has widened or narrowed it.
    zero_places = 0.5 + (zero_places - 0.5) * spans / stored_spans
    zeros = ((zero_places - 0.25) * _ZERO_UNITS).round().clamp(0, _BYTE)
    places = groups / stored_spans[..., None] + _zero_places(zeros)[..., None]
    codes = (places * levels).round_().clamp_(0, levels - 1).flatten(1)
    return Rounded(bits, codes.byte(), scales.byte(), zeros.byte(), row_scales)


def _best_grids(groups: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """For each group: the span of all its levels, and the part of that span which lies below zero."""
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    mean = groups.mean(-1, keepdim=True)
    centred, within = groups - mean, (groups - low) / (high - low).clamp(min=1e-30)
    best = torch.zeros(3, *mean.shape, dtype=torch.float32, device=groups.device)
    for below, above in _CLIPS:
        codes = (within * (levels - 1 + below + above)).sub_(below).round_().clamp_(0, levels - 1)
        # Least squares then gives these codes their best step and offset.
        variance, middle = torch.var_mean(codes, -1, correction=0, keepdim=True)
        covariance = codes.mul_(centred).mean(-1, keepdim=True)
        step = covariance / variance.clamp(min=1e-6)
        tried = torch.stack([covariance * step, step, middle])
        best = torch.where(tried[0] > best[0], tried, best)
    _, step, middle = best
    floor = mean - step * middle
    # A group that lies mostly on one side of zero needs a wider grid, for zero to be in its middle half.
    reach = torch.maximum(-floor, floor + step * levels)
    spans = torch.maximum(step * levels, reach / 0.74).clamp(min=1e-30)
    return spans[..., 0], (0.5 - (floor + step * levels / 2) / spans).clamp(0.25, 0.75)[..., 0]


def _zero_places(zeros: Tensor) -> Tensor:
    return 0.25 + zeros.float() / _ZERO_UNITS


def _signs(matrix: Tensor) -> Tensor:
    run = [1 - 2 * (SIGNS >> place & 1) for place in range(ROTATED_INPUTS)]
    return matrix.new_tensor(run).repeat(matrix.shape[1] // ROTATED_INPUTS)


def _hadamard(matrix: Tensor) -> Tensor:
    """Rotate each run of inputs. This is its own inverse."""
    rotation = pair = matrix.new_tensor([[1, 1], [1, -1]])
    while len(rotation) < ROTATED_INPUTS:
        rotation = torch.kron(pair, rotation)
    return (matrix.unflatten(1, (-1, ROTATED_INPUTS)) @ rotation).flatten(1) / ROTATED_INPUTS**0.5
