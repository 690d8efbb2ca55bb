"""The `deepseek_v4_hybrid_iq2` quantization method of vLLM."""

import torch

from sparkserve_mods.deepseek_v4.quantization import PackedExpertsConfig, PackedExpertsMethod
from sparkserve_mods.hybrid_iq2.layout import FORMAT
from sparkserve_mods.moe.hybrid import HybridExperts


class HybridMethod(PackedExpertsMethod):
    container = HybridExperts

    def _copy_share(self, target: torch.Tensor, tensor: torch.Tensor, axis: int | None) -> None:
        # Gate's rows are followed by up's, and a rank owns its share of each.
        if axis == 1:
            target, tensor, axis = target.unflatten(1, (2, -1)), tensor.unflatten(1, (2, -1)), 2
        super()._copy_share(target, tensor, axis)


class HybridConfig(PackedExpertsConfig):
    form = FORMAT
    method = HybridMethod
