"""The pieces of which a dense layer's weights consist, on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from sparkserve_mods.exl3.inventory import BLOCK, padded
from sparkserve_mods.moe.supported import TILE
from sparkserve_mods.moe.trellis import dequantize

_DECODED_AT_ONCE = 4 << 20
"""Weights. The reference decoder needs about 40 bytes for each."""


@dataclass(frozen=True)
class Matrix:
    """An EXL3 matrix in the checkpoint's shapes, and the part of it that is meant.

    The rotations mix blocks of 128 inputs and of 128 outputs, so the tensors hold whole blocks. Inputs
    outside `inputs` count as zero, and outputs outside `outputs` are dropped.
    """

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    codebook: str
    inputs: range
    outputs: range

    @classmethod
    def whole(cls, trellis: torch.Tensor, suh: torch.Tensor, svh: torch.Tensor, codebook: str) -> "Matrix":
        return cls(trellis, suh, svh, codebook, range(len(suh)), range(len(svh)))

    def cut(self, outputs: slice, inputs: slice = slice(None)) -> "Matrix":
        """A view of some of the outputs and inputs, without the blocks that those do not need."""
        (rows, kept_inputs), (columns, kept_outputs) = map(
            _blocks, (self.inputs[inputs], self.outputs[outputs])
        )
        trellis = self.trellis[_tiles(rows), _tiles(columns)]
        return Matrix(trellis, self.suh[rows], self.svh[columns], self.codebook, kept_inputs, kept_outputs)

    def bands(self, weights: int) -> list["Matrix"]:
        """Cut the outputs between blocks, into parts of at most this many weights or of one block."""
        size, first = max(weights // len(self.suh) // BLOCK, 1) * BLOCK, self.outputs.start
        return [
            self.cut(slice(max(start - first, 0), start - first + size))
            for start in range(first // BLOCK * BLOCK, self.outputs.stop, size)
        ]

    def copied_to(self, device: torch.device) -> "Matrix":
        """A copy whose tiles lie in the kernels' order: all those of 16 outputs, then the next 16."""
        # Through ordinary memory: a GB10 is reported to read mapped files at 0.1 GB/s, or to hang on them.
        trellis, suh, svh = (tensor.clone().to(device) for tensor in (self.trellis, self.suh, self.svh))
        return replace(self, trellis=trellis.transpose(0, 1).contiguous().transpose(0, 1), suh=suh, svh=svh)

    def weight(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights `[outputs, inputs]`, as in `nn.Linear`."""
        parts = []
        for band in self.bands(_DECODED_AT_ONCE):
            matrix = dequantize(band.trellis, band.suh, band.svh, band.codebook).T
            parts.append(matrix[_slice(band.outputs), _slice(band.inputs)].to(dtype))
        return torch.cat(parts)


Piece: TypeAlias = Matrix | torch.Tensor
"""Some of a layer's outputs: packed, or unquantized weights `[outputs, inputs]`."""


def width(piece: Piece) -> int:
    return len(piece.outputs) if isinstance(piece, Matrix) else len(piece)


def joined_weight(pieces: Sequence[Piece]) -> torch.Tensor:
    """The whole layer's weights in float32."""
    return torch.cat([piece.weight() if isinstance(piece, Matrix) else piece.float() for piece in pieces])


def _blocks(wanted: range) -> tuple[slice, range]:
    """The whole blocks that hold a range, and the range within those."""
    first = wanted.start // BLOCK * BLOCK
    return slice(first, padded(wanted.stop)), range(wanted.start - first, wanted.stop - first)


def _tiles(channels: slice) -> slice:
    return slice(channels.start // TILE, channels.stop // TILE)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)
