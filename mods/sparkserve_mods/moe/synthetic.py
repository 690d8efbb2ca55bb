"""Random experts and routings for tests, tuning and benchmarks. Any codes are valid in every format."""

import math
from collections.abc import Mapping

import torch

from sparkserve_mods.moe.exl3 import Exl3Experts, MixedExl3Experts, Rates
from sparkserve_mods.moe.hybrid import HybridExperts
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts
from sparkserve_mods.moe.tensors import TensorSpec

# Root mean square of a weight whose float16 scales are 1.
_EXL3_RMS = 1.244
_IQ2_XXS_RMS = 55.0
_Q2_K_RMS = 13.8
_E2M1_RMS = 2.93


def exl3_experts(count: int, hidden: int, width: int, generator: torch.Generator) -> Exl3Experts:
    """Make random EXL3 experts.

    Unit inputs give gate and up a deviation near 4, so a limit of 10 acts on a few percent of them.
    """
    return Exl3Experts(**_fill_exl3(Exl3Experts.specs(count, hidden, width), hidden, width, generator))


def mixed_exl3_experts(
    rates: Rates,
    hidden: int,
    width: int,
    generator: torch.Generator,
    codebook: str = "mcg",
    *,
    bias: bool = False,
) -> MixedExl3Experts:
    """Make random EXL3 experts at the given rates, scaled like `exl3_experts`."""
    tensors = _fill_exl3(MixedExl3Experts.specs(rates, hidden, width, bias=bias), hidden, width, generator)
    return MixedExl3Experts(**tensors, rates=rates, codebook=codebook)


def rate_table(
    count: int, shares: Mapping[float, float], generator: torch.Generator, *, gated: bool = True
) -> list[list[float]]:
    """Draw each projection's rate by itself. `shares` is how often each rate comes: `{2: 0.8, 3: 0.2}`."""
    odds = torch.tensor(list(shares.values()), dtype=torch.float32, device=generator.device)
    drawn = torch.multinomial(odds.expand(count, -1), 3 if gated else 2, True, generator=generator)
    rates = list(shares)
    return [[rates[index] for index in row] for row in drawn.tolist()]


def mxfp4_experts(count: int, hidden: int, width: int, generator: torch.Generator) -> Mxfp4Experts:
    """Make random MXFP4 experts, scaled like `exl3_experts` to the nearest power of two."""
    tensors = _fill(Mxfp4Experts.specs(count, hidden, width), {}, generator)
    for name, rms in (("w13_scales", 4 / hidden**0.5), ("w2_scales", 0.125 / width**0.5)):
        # Three neighbouring powers of two have 1.32 times the root mean square of the middle one.
        middle = 127 + round(math.log2(rms / (1.32 * _E2M1_RMS)))
        tensors[name].random_(middle - 1, middle + 2, generator=generator)
    return Mxfp4Experts(**tensors)


def hybrid_experts(count: int, hidden: int, width: int, generator: torch.Generator) -> HybridExperts:
    """Make random hybrid experts, scaled like `exl3_experts`.

    Down's offsets centre its weights, as a quantizer's do.
    """
    step = 0.125 / (_Q2_K_RMS * width**0.5)
    sizes = {"w13_iq2xxs_d": 4 / (_IQ2_XXS_RMS * hidden**0.5), "w2_q2k_d": step, "w2_q2k_dmin": 1.5 * step}
    return HybridExperts(**_fill(HybridExperts.specs(count, hidden, width), sizes, generator))


def routing(
    rows: int, count: int, top_k: int, generator: torch.Generator, skew: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Distinct int32 ids and float32 weights that sum to 1.5. The n-th expert's popularity is n ** -skew."""
    device = generator.device
    ranks = torch.randperm(count, generator=generator, device=device) + 1.0
    ids = torch.multinomial((ranks**-skew).expand(rows, count), top_k, generator=generator)
    weights = torch.rand(rows, top_k, generator=generator, device=device) + 0.25
    return ids.int(), 1.5 * weights / weights.sum(-1, keepdim=True)


def _fill_exl3(
    specs: dict[str, TensorSpec], hidden: int, width: int, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    sizes = {
        "w13_suh": 1.0,
        "w13_svh": 4 / (_EXL3_RMS * hidden**0.5),
        "w2_suh": 0.25,
        "w2_svh": 0.5 / (_EXL3_RMS * width**0.5),
        "w13_bias": 1.0,
        "w2_bias": 0.5,
    }
    tensors = _fill(specs, sizes, generator)
    for name in filter(sizes.__contains__, specs):
        flip = torch.rand(tensors[name].shape, generator=generator, device=generator.device) < 0.5
        tensors[name] = torch.where(flip, -tensors[name], tensors[name])
    return tensors


def _fill(
    specs: dict[str, TensorSpec], sizes: dict[str, float], generator: torch.Generator
) -> dict[str, torch.Tensor]:
    """Fill the scales within half of their size in `sizes`, and every other tensor with random bytes."""
    tensors = {}
    for name, (shape, dtype) in specs.items():
        tensor = tensors[name] = torch.empty(shape, dtype=dtype, device=generator.device)
        if name in sizes:
            tensor.uniform_(0.5 * sizes[name], 1.5 * sizes[name], generator=generator)
        else:
            tensor.view(torch.uint8).random_(0, 256, generator=generator)
    return tensors
