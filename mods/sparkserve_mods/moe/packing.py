"""Reorders a layer's weights in place, from the checkpoint's layout into that of csrc/layout.cuh.

Nothing is added or lost. The axis letters below: e expert, s strip, k step, t lane's quarter of the
inputs, and b, h, j, m for the bits of a column in its strip, which is 16b + 8h + 2j + m.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import torch

from sparkserve_mods.moe.exl3 import Exl3Experts, MixedExl3Experts
from sparkserve_mods.moe.hybrid import HybridExperts, iq2_xxs_signs
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts
from sparkserve_mods.moe.program import ALIGNMENT, Matrices
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.supported import TILE
from sparkserve_mods.moe.tensors import tensors_of

_BATCH_BYTES = 16 << 20
_LARGEST_EXPONENT_FIELD = 30  # of a finite float16
_LARGEST_MXFP4_SCALE = 128  # the E8M0 byte whose value, times 2 ** 14, has that field


@dataclass(frozen=True)
class Packed:
    """The addresses that the kernels read, and the tensors that keep them valid."""

    gate_up: Matrices
    down: Matrices
    rotation_scales: dict[str, int]
    """What EXL3 adds to `Stage`, by field: its scales, and any biases."""
    storage: Experts
    places: torch.Tensor | None = None
    gains: tuple[float, float] = (1.0, 1.0)
    """By how much the packed weights of gate and up, and of down, are too small."""


# Reordered weights are valid weights, so no later check could notice a second packing.
_in_use: WeakValueDictionary[int, Packed] = WeakValueDictionary()


def pack(experts: Experts) -> Packed:
    addresses = {name: tensor.data_ptr() for name, tensor in tensors_of(experts).items()}
    for name, address in addresses.items():
        if address in _in_use:
            raise ValueError(f"{name} is already packed; prepare a layer once and keep the result")
        if address % ALIGNMENT:
            raise ValueError(
                f"{name} does not start at a multiple of {ALIGNMENT} bytes; give it its own storage"
            )
    if isinstance(experts, HybridExperts):
        packed = _pack_hybrid(experts)
    elif isinstance(experts, Mxfp4Experts):
        packed = _pack_mxfp4(experts)
    else:
        packed = _pack_exl3(experts)
    _in_use.update(dict.fromkeys(addresses.values(), packed))
    return packed


def _pack_exl3(storage: Exl3Experts | MixedExl3Experts) -> Packed:
    experts = storage.as_mixed() if isinstance(storage, Exl3Experts) else storage
    hidden, width = experts.hidden, experts.width
    gate_up = _rewrite_trellises(
        experts.w13_trellis, [r for row in experts.rates for r in row[:-1]], hidden, width
    )
    down = _rewrite_trellises(experts.w2_trellis, [row[-1] for row in experts.rates], width, hidden)

    # A row is a `Tile` of csrc/layout.cuh, with places as csrc/exl3.cuh describes them.
    half_a_bit = hidden * width // TILE // 2
    table = [
        [32 * (starts[index] // half_a_bit) + int(2 * rates[index]) for index in (0, -2, -1)] + [0]
        for starts, rates in zip(experts.starts, experts.rates, strict=True)
    ]
    places = torch.tensor(table, dtype=torch.int32, device=experts.device)
    addresses = {name: each.data_ptr() for name, each in tensors_of(experts).items() if "trellis" not in name}
    return Packed(Matrices(codes=gate_up), Matrices(codes=down), addresses, storage, places)


def _rewrite_trellises(flat: torch.Tensor, rates: list[float], inputs: int, outputs: int) -> int:
    """Overwrite each run of matrices that have one rate, and return the address of all."""
    start = 0
    for rate, run in itertools.groupby(rates):
        shape = len(list(run)), inputs // TILE, outputs // TILE, int(TILE * rate)
        _rewrite(flat.narrow(0, start, math.prod(shape)).view(shape), _trellis)
        start += math.prod(shape)
    return flat.data_ptr()


def _pack_mxfp4(experts: Mxfp4Experts) -> Packed:
    matrices, gains = [], []
    for codes, scales in ((experts.w13_codes, experts.w13_scales), (experts.w2_codes, experts.w2_scales)):
        excess = max(0, int(scales.max()) - _LARGEST_MXFP4_SCALE)
        factors = _rewrite(scales, partial(_mxfp4_factors, excess=excess))
        matrices.append(Matrices(codes=_rewrite(codes, _mxfp4_codes), scales=factors))
        gains.append(2.0**excess)
    return Packed(matrices[0], matrices[1], {}, experts, gains=(gains[0], gains[1]))


def _pack_hybrid(experts: HybridExperts) -> Packed:
    gate_up = Matrices(
        codes=_rewrite(experts.w13_iq2xxs_qs, _iq2_xxs_codes),
        d=_rewrite(experts.w13_iq2xxs_d, _factors),
    )
    down = Matrices(
        codes=_rewrite(experts.w2_q2k_qs, _q2_k_levels),
        d=_rewrite(experts.w2_q2k_d, _factors),
        dmin=_rewrite(experts.w2_q2k_dmin, _factors),
        scales=_rewrite(experts.w2_q2k_scales, _q2_k_scales),
    )
    return Packed(gate_up, down, {}, experts)


def _rewrite(tensor: torch.Tensor, reorder: Callable[[torch.Tensor], torch.Tensor]) -> int:
    """Overwrite `tensor` a few experts at a time, and return its address."""
    for batch in tensor.split(max(1, _BATCH_BYTES // tensor[0].nbytes)):
        reordered = reorder(batch).clone(memory_format=torch.contiguous_format)
        batch.view(-1).view(reordered.dtype).copy_(reordered.view(-1))
    return tensor.data_ptr()


def _reorder(tensor: torch.Tensor, axes: str, order: str) -> torch.Tensor:
    return tensor.permute(*map(axes.index, order))


def _by_column(tensor: torch.Tensor, *step: int) -> torch.Tensor:
    """`[experts, outputs, ...]` as the axes e s b h j m k, then `step`."""
    return tensor.reshape(tensor.shape[0], tensor.shape[1] // 32, 2, 2, 4, 2, -1, *step)


def _trellis(trellis: torch.Tensor) -> torch.Tensor:
    """Reorder EXL3 tiles for the kernel.

    A lane takes quarter j of two tiles (u) that follow each other along the inputs. It loads a quarter in
    pieces (i) of four words (w), or of fewer where four do not divide it.
    """
    experts, rows, columns, halves = trellis.shape
    piece = math.gcd(halves // 8, 4)
    words = trellis.view(torch.int32).view(experts, rows // 8, 4, 2, columns // 2, 2, 4, -1, piece)
    return _reorder(words, "ektusbjiw", "eskuibjtw")


def _mxfp4_codes(codes: torch.Tensor) -> torch.Tensor:
    return _reorder(_by_column(codes.view(torch.int32), 4, 4), "esbhjmktw", "eskhmbjtw")


def _mxfp4_factors(scales: torch.Tensor, excess: int) -> torch.Tensor:
    """The high byte of the float16 that is `2 ** (14 - excess)` times each scale, or 0 below its range."""
    zero = _LARGEST_MXFP4_SCALE - _LARGEST_EXPONENT_FIELD + excess
    return _reorder(_by_column(scales.clamp(min=zero) - zero << 2, 4), "esbhjmkt", "eskbjthm")


def _factors(factors: torch.Tensor) -> torch.Tensor:
    return _reorder(_by_column(factors), "esbhjmk", "eskbjhm")


def _iq2_xxs_codes(qs: torch.Tensor) -> torch.Tensor:
    """Spell out the eighth signs and fold the scale in, as csrc/hybrid.cuh describes."""
    entries, extra = _by_column(qs.view(torch.int32), 4, 2).unbind(-1)
    places = torch.tensor([16 * (j % 2) + 12 - 4 * (j // 2) for j in range(8)], device=qs.device)
    spread = ((iq2_xxs_signs(qs.device) < 0).int() << places).sum(-1).int()
    signs = extra >> 28 & 15
    for chunk in range(4):
        signs ^= spread[extra >> 7 * chunk & 127] << chunk
    return _reorder(torch.stack((entries, signs)), "uesbhjmkt", "eskubjthm")


def _q2_k_levels(qs: torch.Tensor) -> torch.Tensor:
    """Reorder Q2_K levels for the kernel.

    A step is 32 bytes with lane t's levels at bit 2t of each. Gather each group's (u) into a word.
    """
    even_and_odd = _by_column(qs, 2, 8, 2)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=qs.device).view(4, 1, 1)
    packed = qs.new_zeros(*even_and_odd.shape[:-2], 4, 2, 2)
    for pair in range(4):
        packed |= (even_and_odd[..., None, pair::4, :] >> shifts & 3) << 2 * pair
    words = packed.transpose(-1, -2).contiguous().flatten(-2).view(torch.int32).squeeze(-1)
    return _reorder(words, "esbhjmkut", "eskubjthm")


def _q2_k_scales(scales: torch.Tensor) -> torch.Tensor:
    return _reorder(_by_column(scales, 4, 2), "esbhjmktu", "eskbjtuhm")
