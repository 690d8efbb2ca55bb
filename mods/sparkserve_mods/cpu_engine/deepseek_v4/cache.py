"""Rows of DeepSeek V4's paged FP8 caches.

Sizes and precision are a GPU's. The order of the bytes is our own, since no other code reads them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_FP8_MAX = 448.0
_EXPONENT_BIAS = 127


@dataclass(frozen=True)
class RowFormat:
    """`quantized` FP8 values, `plain` bfloat16 values, and an exponent for each `group` of the former."""

    size: int
    quantized: int
    plain: int
    group: int


ATTENTION = RowFormat(size=584, quantized=448, plain=64, group=64)
INDEX = RowFormat(size=132, quantized=128, plain=0, group=128)


def quantize(groups: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values, and the power of two that restores each group along the last axis."""
    exponents = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / _FP8_MAX).log2().ceil()
    return (groups / exponents.exp2()).to(torch.float8_e4m3fn), exponents


def write(form: RowFormat, pages: Tensor, page_rows: int, slots: Tensor, values: Tensor) -> None:
    """Store `values[i]` at `slots[i]` of `pages`, which is `[pages, bytes]`. Slot -1 is padding."""
    values, slots = values[: len(slots)][slots >= 0].float(), slots[slots >= 0]
    if not len(slots):
        return
    fp8, exponents = quantize(values[:, : form.quantized].unflatten(1, (-1, form.group)))
    parts = [fp8.flatten(1).view(torch.uint8), (exponents.flatten(1) + _EXPONENT_BIAS).to(torch.uint8)]
    if form.plain:
        parts.insert(1, values[:, form.quantized :].bfloat16().view(torch.uint8))
    rows = torch.cat(parts, 1)
    _rows(form, pages, page_rows)[slots // page_rows, slots % page_rows, : rows.shape[1]] = rows


def read(form: RowFormat, pages: Tensor, page_rows: int, slots: Tensor) -> Tensor:
    """The float32 values at `slots`, a vector with no padding."""
    rows = _rows(form, pages, page_rows)[slots // page_rows, slots % page_rows]
    plain_end = form.quantized + 2 * form.plain
    exponents = rows[:, plain_end : plain_end + form.quantized // form.group].float() - _EXPONENT_BIAS
    values = rows[:, : form.quantized].view(torch.float8_e4m3fn).float()
    values *= exponents.exp2().repeat_interleave(form.group, 1)
    return torch.cat((values, rows[:, form.quantized : plain_end].view(torch.bfloat16).float()), 1)


def _rows(form: RowFormat, pages: Tensor, page_rows: int) -> Tensor:
    return pages[:, : page_rows * form.size].unflatten(1, (page_rows, form.size))
