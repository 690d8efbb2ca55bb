"""The `exl3` quantization method of vLLM."""

import torch

from sparkserve_mods.deepseek_v4.layout import Slot
from sparkserve_mods.deepseek_v4.quantization import LoadError, PackedExpertsConfig, PackedExpertsMethod
from sparkserve_mods.exl3.layout import CODEBOOK_MARKER, FORMAT
from sparkserve_mods.moe.exl3 import MCG_MULTIPLIER, Exl3Experts


class Exl3Method(PackedExpertsMethod):
    container = Exl3Experts

    def place(self, layer: torch.nn.Module, name: str, slot: Slot, tensor: torch.Tensor) -> None:
        if slot.field != CODEBOOK_MARKER:
            super().place(layer, name, slot, tensor)
        elif (found := int(tensor) & 0xFFFFFFFF) != MCG_MULTIPLIER:
            problem = f"{name} is {found:#x}, expected the MCG codebook's multiplier {MCG_MULTIPLIER:#x}"
            raise LoadError.listing(FORMAT, [problem])


class Exl3Config(PackedExpertsConfig):
    form = FORMAT
    method = Exl3Method
