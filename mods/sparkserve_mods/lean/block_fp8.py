"""DeepSeek's FP8: E4M3 values, and a power of two for each block of 128 by 128."""

import torch
from torch import Tensor

BLOCK = 128
_LARGEST = 448


def shrink(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the scales. A matrix that came from this format returns to it without loss."""
    blocks = _blocks(matrix.float())
    scales = (blocks.abs().amax((1, 3)).clamp(min=1e-20) / _LARGEST).log2().ceil().exp2()
    return (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn).view(matrix.shape), scales


def expand(values: Tensor, scales: Tensor, rows: slice | None = None) -> Tensor:
    """The matrix in float32, or those of its `rows`, which must be whole blocks."""
    if rows is not None:
        values, scales = values[rows], scales[rows.start // BLOCK : rows.stop // BLOCK]
    return (_blocks(values.float()) * scales.float()[:, None, :, None]).view(values.shape)


def _blocks(matrix: Tensor) -> Tensor:
    return matrix.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
