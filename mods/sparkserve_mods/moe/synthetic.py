"""Random experts and routings for tests, tuning and benchmarks. Any bytes are valid in both formats."""

import torch

from sparkserve_mods.moe.exl3 import Exl3Experts
from sparkserve_mods.moe.hybrid import HybridExperts
from sparkserve_mods.moe.tensors import TensorSpec

# Root mean square of a weight whose float16 scales are 1.
_EXL3_RMS = 1.244
_IQ2_XXS_RMS = 55.0
_Q2_K_RMS = 13.8


def exl3_experts(count: int, hidden: int, width: int, generator: torch.Generator) -> Exl3Experts:
    """Make random EXL3 experts.

    Unit inputs give gate and up a deviation near 4, so a limit of 10 acts on a few percent of them.
    """
    sizes = {
        "w13_suh": 1.0,
        "w13_svh": 4 / (_EXL3_RMS * hidden**0.5),
        "w2_suh": 0.25,
        "w2_svh": 0.5 / (_EXL3_RMS * width**0.5),
    }
    tensors = _fill(Exl3Experts.specs(count, hidden, width), sizes, generator)
    for name in sizes:
        flip = torch.rand(tensors[name].shape, generator=generator, device=generator.device) < 0.5
        tensors[name] = torch.where(flip, -tensors[name], tensors[name])
    return Exl3Experts(**tensors)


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
