"""Decodes one EXL3 matrix, at any rate and with any codebook, in plain PyTorch."""

from functools import cache

import torch

from sparkserve_mods.moe import supported
from sparkserve_mods.moe.supported import TILE

_ROTATION_BLOCK = 128
_3INST_MULTIPLIER, _3INST_INCREMENT = 89226354, 64248484
_MUL1_STEP, _MUL1_OFFSET = 0.00676727294921875, -10.3828125  # float16 0x1EEE and 0xC931


def dequantize(
    trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor, codebook: str = "mcg"
) -> torch.Tensor:
    """The float32 matrix `[inputs, outputs]` of one projection, so that `y = x @ matrix`."""
    inner = inner_matrix(trellis, codebook).float()
    return suh.float()[:, None] * rotate(rotate(inner).T).T * svh.float()


def inner_matrix(trellis: torch.Tensor, codebook: str = "mcg") -> torch.Tensor:
    """The float16 codebook values `[inputs, outputs]`, before rotations and scales."""
    rows, columns, _ = trellis.shape
    values = codebook_values(trellis.device, codebook)[tile_states(trellis)]
    # A position's eight bits are, from the top: column 0-7, row pair 0-3, column + 8, row + 8, row + 1.
    values = values.view(rows, columns, 8, 4, 2, 2, 2).permute(0, 5, 3, 6, 1, 4, 2)
    return values.reshape(rows * TILE, columns * TILE)


def tile_states(trellis: torch.Tensor) -> torch.Tensor:
    """Each tile's 256 states: 16-bit windows, as many bits apart as the rate, on the ring of its words.

    At a rate such as 2.5, the steps are 2 and 3 in turn.
    """
    if problems := supported.rate_problems([trellis.shape[-1] / TILE]):
        raise ValueError(problems[0])
    words = trellis.contiguous().view(torch.int32).long() & 0xFFFFFFFF
    with_previous = (words.roll(1, -1) & 0xFFFF) << 32 | words
    last_bits = torch.arange(1, TILE * TILE + 1, device=trellis.device) * trellis.shape[-1] // TILE - 1
    return with_previous[..., last_bits // 32] >> 31 - last_bits % 32 & 0xFFFF


@cache
def codebook_values(device: torch.device, name: str = "mcg") -> torch.Tensor:
    """The float16 value of each of the 65,536 states."""
    if problems := supported.codebook_problems([name]):
        raise ValueError(problems[0])
    states = torch.arange(1 << 16, device="cpu")
    mixed = (
        states * _3INST_MULTIPLIER + _3INST_INCREMENT if name == "3inst" else states * supported.MARKERS[name]
    )
    if name == "mul1":
        sums = mixed.to(torch.int32).view(torch.uint8).view(-1, 4).sum(-1)
        return ((1024 + sums).float() * _MUL1_STEP + _MUL1_OFFSET).half().to(device)
    halves = (mixed & 0x8FFF8FFF ^ 0x3B603B60).to(torch.int32).view(torch.float16).view(-1, 2)
    return halves.float().sum(-1).half().to(device)


def rotate(matrix: torch.Tensor) -> torch.Tensor:
    """Apply the orthonormal Hadamard matrix to each block of 128 columns.

    Butterflies keep this exact in float32 whatever precision the process allows matrix products.
    """
    result = matrix.contiguous()
    for stage in range(_ROTATION_BLOCK.bit_length() - 1):
        low, high = result.view(-1, 2, 1 << stage).unbind(1)
        result = torch.stack((low + high, low - high), 1)
    return result.view(matrix.shape) * _ROTATION_BLOCK**-0.5
