"""The vLLM quantization config that both formats of DeepSeek V4 build on."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from vllm import ModelRegistry
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

from sparkserve_mods.deepseek_v4.audit import check_settings
from sparkserve_mods.deepseek_v4.contents import Contents
from sparkserve_mods.deepseek_v4.layout import RELEASED, Entries, Format
from sparkserve_mods.deepseek_v4.mxfp4 import Mxfp4Method
from sparkserve_mods.lean import hooks
from sparkserve_mods.moe.method import LoadError as LoadError
from sparkserve_mods.moe.method import PackedExpertsMethod as PackedExpertsMethod
from sparkserve_mods.moe.method import off_the_file as off_the_file


class PackedExpertsConfig(DeepseekV4FP8Config):
    """DeepSeek's FP8 for the dense layers, and a subclass's method for the routed experts."""

    form: Format
    method: ClassVar[type[PackedExpertsMethod]]
    contents: Contents | None = None
    """Set by the model, before it builds its layers."""

    @classmethod
    def register(cls) -> None:
        register_quantization_config(cls.get_name())(cls)
        hooks.install()
        models = "sparkserve_mods.deepseek_v4.models"
        ModelRegistry.register_model("DeepseekV4ForCausalLM", f"{models}:DeepseekV4ForCausalLM")
        ModelRegistry.register_model("DSparkDraftModel", f"{models}:DSparkDeepseekV4ForCausalLM")
        with_vision = "DeepseekV4ForConditionalGeneration"
        ModelRegistry.register_model(with_vision, f"sparkserve_mods.deepseek_v4.vision:{with_vision}")

    @classmethod
    def get_name(cls) -> str:
        return cls.form.quant_method

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def override_quantization_method(cls, *args: Any, **kwargs: Any) -> None:
        """Claim no checkpoint.

        vLLM asks this about every checkpoint, and the parent would claim DeepSeek's own.
        """

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """vLLM gives a DSpark drafter the target's class, even one from a repository of DeepSeek's own."""
        form = cls.form
        if config.get("quant_method") in ("fp8", RELEASED.quant_method):
            form, config = RELEASED, {**config, "quant_method": RELEASED.quant_method}
        if problems := check_settings(form, config):
            raise LoadError.listing(form, problems)
        made = cls(
            is_checkpoint_fp8_serialized=True, activation_scheme="dynamic", weight_block_size=[128, 128]
        )
        made.form = form
        return made

    def expert_method(self, moe: Any, tensors: Entries) -> PackedExpertsMethod:
        """The method of a layer whose experts, in this format, are these tensors."""
        return self.method(moe)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            if self.contents is None:
                return self.method(layer.moe_config)
            number = extract_layer_index(prefix)
            if self.contents.form.mxfp4_drafter and number >= len(self.contents.sizes.compression):
                return Mxfp4Method(layer.moe_config)
            return self.expert_method(layer.moe_config, self.contents.layer_experts(number))
        if prefix.endswith(".attn.wo_a") and not self.form.wo_a_is_fp8:
            return UnquantizedLinearMethod()
        return super().get_quant_method(layer, prefix)
