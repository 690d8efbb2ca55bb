"""The vLLM MoE method for a drafter's routed experts in MXFP4, as DeepSeek releases them."""

from typing import Any

import torch

from sparkserve_mods.moe.method import PackedExpertsMethod
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts
from sparkserve_mods.shards import Slot

_SMALL_SCALE = 120


class Mxfp4Method(PackedExpertsMethod):
    container = Mxfp4Experts

    def create_weights(self, layer: torch.nn.Module, *sizes: Any, **options: Any) -> None:
        super().create_weights(layer, *sizes, **options)
        if self._dummy:  # vLLM's dummy loader leaves integers as they are, and a scale of 255 is NaN
            layer.w13_scales.data.fill_(_SMALL_SCALE)
            layer.w2_scales.data.fill_(_SMALL_SCALE)

    def place(self, layer: torch.nn.Module, name: str, slot: Slot, tensor: torch.Tensor) -> None:
        self._require_unpacked()
        expert, *half = slot.within
        target = getattr(layer, slot.field).data[expert]
        self._copy_share(
            target.chunk(2)[half[0]] if half else target, tensor.view(torch.uint8), slot.split_axis
        )
