"""The vLLM quantization config of DeepSeek V4 with EXL3 experts and DeepSeek's own FP8 dense layers."""

from typing import Any

from sparkserve_mods.deepseek_v4.layout import Entries
from sparkserve_mods.deepseek_v4.quantization import PackedExpertsConfig
from sparkserve_mods.exl3.experts import Exl3Method
from sparkserve_mods.exl3.layout import FORMAT, rates_of


class Exl3Config(PackedExpertsConfig):
    form = FORMAT
    method = Exl3Method

    def expert_method(self, moe: Any, tensors: Entries) -> Exl3Method:
        rates = rates_of(tensors)
        return Exl3Method(moe, None if set(rates) == {(2, 2, 2)} else rates)
