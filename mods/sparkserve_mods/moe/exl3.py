"""EXL3 with 2 bits a weight and the MCG codebook: the container and the reference decoder."""

from dataclasses import dataclass
from functools import cache

import torch

from sparkserve_mods.moe.tensors import TensorSpec, check_tensors, check_widths

MCG_MULTIPLIER = 0xCBAC1FED
_TILE = 16
_ROTATION_BLOCK = 128


@dataclass(frozen=True, eq=False)
class Exl3Experts:
    """One layer's experts as the checkpoint stores them, stacked. Axis 1 of `w13_*` is gate, up."""

    w13_trellis: torch.Tensor
    w13_suh: torch.Tensor
    w13_svh: torch.Tensor
    w2_trellis: torch.Tensor
    w2_suh: torch.Tensor
    w2_svh: torch.Tensor

    def __post_init__(self) -> None:
        check_tensors(self, self.specs(self.count, self.hidden, self.width))

    @staticmethod
    def specs(count: int, hidden: int, width: int) -> dict[str, TensorSpec]:
        """Shape and dtype of every field, for `count` experts of `hidden` x `width`."""
        check_widths(hidden, width)
        return {
            "w13_trellis": TensorSpec((count, 2, hidden // _TILE, width // _TILE, 32), torch.int16),
            "w13_suh": TensorSpec((count, 2, hidden), torch.float16),
            "w13_svh": TensorSpec((count, 2, width), torch.float16),
            "w2_trellis": TensorSpec((count, width // _TILE, hidden // _TILE, 32), torch.int16),
            "w2_suh": TensorSpec((count, width), torch.float16),
            "w2_svh": TensorSpec((count, hidden), torch.float16),
        }

    @property
    def count(self) -> int:
        return self.w2_svh.shape[0]

    @property
    def hidden(self) -> int:
        return self.w2_svh.shape[-1]

    @property
    def width(self) -> int:
        return self.w2_suh.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.w2_svh.device

    def dequantize(self, expert: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gate, up and down of one expert in float32, each `[outputs, inputs]` as in `nn.Linear`."""
        gate, up = map(dequantize, self.w13_trellis[expert], self.w13_suh[expert], self.w13_svh[expert])
        return gate.T, up.T, dequantize(self.w2_trellis[expert], self.w2_suh[expert], self.w2_svh[expert]).T


def dequantize(trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor) -> torch.Tensor:
    """The float32 matrix `[inputs, outputs]` of one projection, so that `y = x @ matrix`."""
    inner = inner_matrix(trellis).float()
    return suh.float()[:, None] * _rotate(_rotate(inner).T).T * svh.float()


def inner_matrix(trellis: torch.Tensor) -> torch.Tensor:
    """The float16 codebook values `[inputs, outputs]`, before rotations and scales."""
    rows, columns, _ = trellis.shape
    values = codebook(trellis.device)[tile_states(trellis)]
    # A position's eight bits are, from the top: column 0-7, row pair 0-3, column + 8, row + 8, row + 1.
    values = values.view(rows, columns, 8, 4, 2, 2, 2).permute(0, 5, 3, 6, 1, 4, 2)
    return values.reshape(rows * _TILE, columns * _TILE)


def tile_states(trellis: torch.Tensor) -> torch.Tensor:
    """Each tile's 256 states: 16-bit windows, two bits apart, on the ring of its 16 words."""
    words = trellis.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    with_previous = (words.roll(1, -1) & 0xFFFF) << 32 | words
    shifts = torch.arange(30, -1, -2, device=trellis.device)
    return (with_previous[..., None] >> shifts & 0xFFFF).flatten(-2)


@cache
def codebook(device: torch.device) -> torch.Tensor:
    """The float16 value of each of the 65,536 states."""
    mixed = (torch.arange(1 << 16, device="cpu") * MCG_MULTIPLIER & 0x8FFF8FFF) ^ 0x3B603B60
    halves = mixed.to(torch.int32).view(torch.float16).view(-1, 2)
    return halves.float().sum(-1).half().to(device)


def _rotate(matrix: torch.Tensor) -> torch.Tensor:
    """Apply the orthonormal Hadamard matrix to each block of 128 columns.

    Butterflies keep this exact in float32 whatever precision the process allows matrix products.
    """
    result = matrix.reshape(-1, _ROTATION_BLOCK)
    for stage in range(_ROTATION_BLOCK.bit_length() - 1):
        low, high = result.view(-1, 2, 1 << stage).unbind(1)
        result = torch.stack((low + high, low - high), 1)
    return result.view(matrix.shape) * _ROTATION_BLOCK**-0.5
