"""Reorders a layer's weights in place, from the checkpoint's layout into that of csrc/layout.cuh.

Nothing is added or lost. The axis letters below: e expert, s strip, k step, t lane's quarter of the
inputs, and b, h, j, m for the bits of a column in its strip, which is 16b + 8h + 2j + m.
"""

from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch

from sparkserve_mods.moe.exl3 import Exl3Experts
from sparkserve_mods.moe.hybrid import HybridExperts, iq2_xxs_signs
from sparkserve_mods.moe.program import ALIGNMENT, Matrices
from sparkserve_mods.moe.reference import Experts

_BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Packed:
    """The addresses that the kernels read, and the tensors that keep them valid."""

    gate_up: Matrices
    down: Matrices
    rotation_scales: dict[str, int]
    storage: Experts


# Reordered weights are valid weights, so no later check could notice a second packing.
_in_use: WeakValueDictionary[int, Packed] = WeakValueDictionary()


def pack(experts: Experts) -> Packed:
    addresses = {name: tensor.data_ptr() for name, tensor in vars(experts).items()}
    for name, address in addresses.items():
        if address in _in_use:
            raise ValueError(f"{name} is already packed; prepare a layer once and keep the result")
        if address % ALIGNMENT:
            raise ValueError(
                f"{name} does not start at a multiple of {ALIGNMENT} bytes; give it its own storage"
            )
    packed = _pack_exl3(experts) if isinstance(experts, Exl3Experts) else _pack_hybrid(experts)
    _in_use.update(dict.fromkeys(addresses.values(), packed))
    return packed


def _pack_exl3(experts: Exl3Experts) -> Packed:
    gate_up = _rewrite(experts.w13_trellis.flatten(0, 1), _trellis)
    down = _rewrite(experts.w2_trellis, _trellis)
    return Packed(
        Matrices(codes=gate_up),
        Matrices(codes=down),
        {name: getattr(experts, name).data_ptr() for name in ("w13_suh", "w13_svh", "w2_suh", "w2_svh")},
        experts,
    )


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

    A lane takes quarter j (four words, w) of two tiles (u) that follow each other along the inputs.
    """
    experts, rows, columns, _ = trellis.shape
    words = trellis.view(torch.int32).view(experts, rows // 8, 4, 2, columns // 2, 2, 4, 4)
    return _reorder(words, "ektusbjw", "eskubjtw")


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
