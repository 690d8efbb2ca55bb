"""IQ2_XXS gate and up with Q2_K down, both ggml formats: the container and the reference decoders."""

from dataclasses import dataclass
from functools import cache

import torch

from sparkserve_mods.moe.tensors import TensorSpec, check_tensors, check_widths

_BLOCK = 256

# ggml's IQ2_XXS grid. Each number holds eight 2-bit indices into _MAGNITUDES, lowest first.
_MAGNITUDES = (8, 25, 43)
_GRID = """
    0000 0002 0005 0008 000a 0011 0014 0020 0022 0028 002a 0041 0044 0050 0058 0061
    0064 0080 0082 008a 00a2 0101 0104 0110 0115 0140 0184 0198 0200 0202 0222 0282
    0401 0404 0410 0421 0424 0440 0442 0448 0460 0481 0484 0490 04a4 0500 0502 0508
    0520 0546 0569 0580 0591 0609 0610 0640 0684 06a4 0800 0805 0808 0814 0828 0841
    0844 0850 0852 0888 0904 0940 0a02 0a14 1001 1004 1010 1021 1040 1060 1084 1090
    1095 1100 1108 1120 1150 115a 1180 1224 1245 1400 1408 1420 1425 1449 1480 1518
    1562 1600 1616 1801 1804 1810 1840 1881 1900 1905 19a0 1a51 2000 2002 200a 2044
    2061 2080 2082 2129 2148 2200 2202 2401 2404 2410 2440 2456 2500 2541 2564 2690
    2808 2820 2894 2a44 4001 4004 4010 4018 4021 4024 4040 4048 4056 4060 4081 4084
    4090 4100 4120 4161 4180 4185 4201 4210 4248 4256 4268 4400 4408 4420 4480 4499
    4512 4524 4600 4801 4804 4810 4840 4845 4900 4958 4961 4982 4a45 4a90 5000 5008
    5011 5019 5020 5080 5088 5104 5142 51a4 5291 5490 5492 550a 5601 5654 5800 5811
    5819 5864 5940 5a08 6004 6010 6040 6068 6100 6155 6218 6260 6400 6405 6510 6512
    6584 6842 8000 8002 800a 8041 8082 8104 8118 8140 8211 8401 8404 8410 8415 8440
    8460 8500 8546 8594 8609 8640 8660 8802 8904 8a11 9004 9010 9024 9040 90a1 9116
    9180 9245 9400 9422 9444 9551 9881 9920 a002 a050 a085 a109 a200 a418 a850 a904
"""
IQ2_XXS_GRID = tuple(int(entry, 16) for entry in _GRID.split())


@dataclass(frozen=True, eq=False)
class HybridExperts:
    """One layer's experts as the checkpoint stores them. Axis 1 of `w13_*` is gate's rows, then up's."""

    w13_iq2xxs_d: torch.Tensor
    w13_iq2xxs_qs: torch.Tensor
    w2_q2k_scales: torch.Tensor
    w2_q2k_qs: torch.Tensor
    w2_q2k_d: torch.Tensor
    w2_q2k_dmin: torch.Tensor

    def __post_init__(self) -> None:
        check_tensors(self, self.specs(self.count, self.hidden, self.width))

    @staticmethod
    def specs(count: int, hidden: int, width: int) -> dict[str, TensorSpec]:
        """Shape and dtype of every field, for `count` experts of `hidden` x `width`."""
        check_widths(hidden, width)
        w13, w2 = (count, 2 * width, hidden // _BLOCK), (count, hidden, width // _BLOCK)
        return {
            "w13_iq2xxs_d": TensorSpec(w13, torch.float16),
            "w13_iq2xxs_qs": TensorSpec((*w13, 64), torch.uint8),
            "w2_q2k_scales": TensorSpec((*w2, 16), torch.uint8),
            "w2_q2k_qs": TensorSpec((*w2, 64), torch.uint8),
            "w2_q2k_d": TensorSpec(w2, torch.float16),
            "w2_q2k_dmin": TensorSpec(w2, torch.float16),
        }

    @property
    def count(self) -> int:
        return self.w2_q2k_d.shape[0]

    @property
    def hidden(self) -> int:
        return self.w13_iq2xxs_d.shape[-1] * _BLOCK

    @property
    def width(self) -> int:
        return self.w2_q2k_d.shape[-1] * _BLOCK

    @property
    def device(self) -> torch.device:
        return self.w2_q2k_d.device

    def dequantize(self, expert: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gate, up and down of one expert in float32, each `[outputs, inputs]` as in `nn.Linear`."""
        gate, up = dequantize_iq2_xxs(self.w13_iq2xxs_d[expert], self.w13_iq2xxs_qs[expert]).chunk(2)
        down = dequantize_q2_k(
            self.w2_q2k_scales[expert],
            self.w2_q2k_qs[expert],
            self.w2_q2k_d[expert],
            self.w2_q2k_dmin[expert],
        )
        return gate, up, down


def dequantize_iq2_xxs(d: torch.Tensor, qs: torch.Tensor) -> torch.Tensor:
    """Float32 `[..., blocks * 256]` from `d` `[..., blocks]` and `qs` `[..., blocks, 64]`."""
    groups = qs.unflatten(-1, (8, 8))
    extra = groups[..., 4:].contiguous().view(torch.int32)
    sign_codes = extra >> torch.arange(0, 28, 7, device=qs.device) & 127
    scales = d.float()[..., None, None] * (2 * (extra >> 28 & 15) + 1) / 8
    values = _magnitude_table(qs.device)[groups[..., :4].long()] * iq2_xxs_signs(qs.device)[sign_codes]
    return (scales[..., None] * values).flatten(-4)


def dequantize_q2_k(
    scales: torch.Tensor, qs: torch.Tensor, d: torch.Tensor, dmin: torch.Tensor
) -> torch.Tensor:
    """Float32 `[..., blocks * 256]` from the four fields, whose axes start with `[..., blocks]`."""
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device=qs.device)[:, None]
    levels = (qs.unflatten(-1, (2, 1, 32)) >> shifts & 3).reshape(*scales.shape, 16)
    steps = d.float()[..., None] * (scales & 15)
    offsets = dmin.float()[..., None] * (scales >> 4)
    return (steps[..., None] * levels - offsets[..., None]).flatten(-3)


@cache
def _magnitude_table(device: torch.device) -> torch.Tensor:
    """The float32 magnitudes `[256, 8]`."""
    rows = [[_MAGNITUDES[entry >> 2 * j & 3] for j in range(8)] for entry in IQ2_XXS_GRID]
    return torch.tensor(rows, dtype=torch.float32, device=device)


@cache
def iq2_xxs_signs(device: torch.device) -> torch.Tensor:
    """The float32 signs `[128, 8]`. The eighth sign makes the number of negative ones even."""
    codes = [code | (code.bit_count() & 1) << 7 for code in range(128)]
    rows = [[1 - 2 * (code >> j & 1) for j in range(8)] for code in codes]
    return torch.tensor(rows, dtype=torch.float32, device=device)
