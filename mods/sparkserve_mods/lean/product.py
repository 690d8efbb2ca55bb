"""Rounds and packs a layer's matrix, checks the kernels on it, and multiplies with it in two launches."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sparkserve_mods.lean.packing import STEP, STRIP, pack_codes, pack_grids
from sparkserve_mods.lean.program import PRODUCT_ROWS, THREADS, TILE_ROWS, WARPS, Arguments, DenseProgram
from sparkserve_mods.lean.rounding import round_matrix
from sparkserve_mods.moe.errors import KernelError, SelfTestError
from sparkserve_mods.moe.kernels import Module, load_module

TOLERANCE = 1e-2
_PIECE_WEIGHTS = 1 << 22
"""Rounded at a time. The search needs about forty bytes for each."""
_PIECE_UNIT = 128
_CHECKED_ROWS = (1, *(rows - 3 for rows in PRODUCT_ROWS[1:]))
_VECTOR = 4
"""Inputs that a thread reads at once."""


@dataclass(frozen=True)
class PackedMatrix:
    program: DenseProgram
    module: Module
    codes: Tensor
    grids: Tensor
    row_scales: Tensor
    parts: int
    """Equal runs of the outputs, each with inputs of its own."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes) * STRIP, self.codes.shape[1] * STEP

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.grids.nbytes + self.row_scales.nbytes

    def multiply(self, x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """`x` is `[rows, inputs]`, or `[rows, parts, inputs]`. `dtype` may also be float32."""
        (strips, steps), rows = self.codes.shape[:2], len(x)
        parted = x[:, None] if x.dim() == 2 else x
        if (x.dtype, parted.shape[1:]) != (torch.bfloat16, (self.parts, steps * STEP)):
            raise ValueError(f"x is {x.dtype} {list(x.shape)}, not bfloat16 rows of {steps * STEP} inputs")
        if parted.stride(2) != 1 or math.gcd(*parted.stride()[:2], parted.storage_offset()) % _VECTOR:
            parted = parted.clone(memory_format=torch.contiguous_format)
        out = x.new_empty(*x.shape[:-1], strips * STRIP // self.parts, dtype=dtype)
        if not rows:
            return out
        # Made anew for each call, as layers run on several streams.
        activations = x.new_empty(x.numel(), dtype=torch.float16)
        tile, tiles = min(rows, TILE_ROWS), math.ceil(rows / TILE_ROWS)
        name = f"dense_product_{next(most for most in PRODUCT_ROWS if most >= tile)}"
        splits = _splits(strips, steps, self.module.resident_blocks(name))
        tensors = (self.codes, self.grids, self.row_scales, parted, activations, out)
        sizes = (rows, self.parts, steps, strips, splits.bit_length() - 1, dtype == torch.float32)
        arguments = Arguments(*(tensor.data_ptr() for tensor in tensors), *parted.stride()[:2], *sizes)
        rotations = math.ceil(tile * self.parts * steps / WARPS)
        self.module.launch("dense_rotate", (rotations, tiles), THREADS, arguments)
        self.module.launch(name, (math.ceil(strips * splits / WARPS), tiles), THREADS, arguments, early=True)
        return out


def _splits(strips: int, steps: int, resident_blocks: int) -> int:
    """Among how many warps to share a strip: as many as leave all the blocks on the GPU at once."""
    splits = 1
    while splits < WARPS and steps % (2 * splits) == 0 and strips * 2 * splits <= WARPS * resident_blocks:
        splits *= 2
    return splits


def prepare(
    rows_of: Callable[[slice], Tensor],
    shape: tuple[int, int],
    bits: int,
    *,
    parts: int = 1,
    self_test: bool = True,
) -> PackedMatrix:
    """Pack the matrix `[outputs, inputs]`, whose rows `rows_of` gives in runs of 128.

    Raises `KernelError`, or its subclass `SelfTestError` if the kernels disagree with the reference.
    """
    outputs, inputs = shape
    if inputs % STEP or outputs % (parts * STRIP):
        raise KernelError(
            f"a layer of {outputs} outputs and {inputs} inputs cannot be packed, as they must be multiples "
            f"of {parts * STRIP} and {STEP}; set DENSE_BITS=8 and LEAN_STEP=false"
        )
    device, share = rows_of(slice(0, _PIECE_UNIT)).device, outputs // parts
    random = torch.Generator(device).manual_seed(0)
    x = torch.randn(TILE_ROWS, parts, inputs, generator=random, device=device, dtype=torch.bfloat16)
    length = max(1, _PIECE_WEIGHTS // inputs // _PIECE_UNIT) * _PIECE_UNIT
    pieces, expected = [], []
    for part in range(parts):
        for start in range(part * share, (part + 1) * share, length):
            rounded = round_matrix(rows_of(slice(start, min(start + length, (part + 1) * share))), bits)
            pieces.append((pack_codes(rounded), pack_grids(rounded), rounded.row_scales))
            if self_test:
                expected.append(x[:, part].float() @ rounded.matrix().T)
    program = DenseProgram(bits)
    codes, grids, row_scales = map(torch.cat, zip(*pieces, strict=True))
    packed = PackedMatrix(program, load_module(program, device), codes, grids, row_scales, parts)
    if self_test:
        _check(packed, x, torch.cat(expected, 1))
    return packed


def _check(packed: PackedMatrix, x: Tensor, expected: Tensor) -> None:
    for rows in _CHECKED_ROWS:
        found, wanted = packed.multiply(x[:rows]).flatten(1), expected[:rows]
        if not (error := (found - wanted).norm()) <= TOLERANCE * wanted.norm():
            raise SelfTestError(
                f"the {packed.program.bits}-bit dense kernel disagrees with the reference on this GPU. "
                f"Relative error: {error / wanted.norm():.2g} for {rows} rows; allowed: {TOLERANCE}. "
                "DENSE_BITS=8 with LEAN_STEP=false serves without it. "
                "Please open an issue with this message and the output of `sparkserve doctor`."
            )
