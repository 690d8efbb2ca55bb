"""The vLLM quantization config and MoE method that both formats build on."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from vllm import ModelRegistry
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.models.deepseek_v4.quant_config import DeepseekV4FP8Config

from sparkserve_mods.deepseek_v4.audit import abridge, check_settings
from sparkserve_mods.deepseek_v4.layout import Format, Slot
from sparkserve_mods.moe.kernels import KernelLayer
from sparkserve_mods.moe.layer import Layer, prepare
from sparkserve_mods.moe.reference import Experts

logger = init_logger(f"vllm.{__name__}")

_PIECE_BYTES = 16 << 20


def off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor into ordinary memory.

    A GB10 is reported to read mapped files at 0.1 GB/s, or to hang on them.
    """
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.is_cpu else tensor


class LoadError(ValueError):
    """The checkpoint cannot be served as it is. Each problem names its tensor or setting."""

    @classmethod
    def listing(cls, form: Format, problems: list[str]) -> Self:
        return cls(f"The {form.quant_method} checkpoint cannot be loaded: {'; '.join(abridge(problems))}")


class PackedExpertsMethod(FusedMoEMethodBase):
    """Holds a layer's experts packed, in parameters that are allocated once and filled in place."""

    container: ClassVar[type[Experts]]

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        config = get_current_vllm_config()
        self._max_rows = config.scheduler_config.max_num_batched_tokens
        self._dummy = config.load_config.load_format == "dummy"
        self._fields: list[str] = []
        self._routed: Layer | None = None
        self.verified = False
        """Set by the loader once the whole checkpoint has passed."""

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        specs = self.container.specs(num_experts, hidden_size, intermediate_size_per_partition)
        for field, (shape, dtype) in specs.items():
            layer.register_parameter(field, torch.nn.Parameter(torch.empty(shape, dtype=dtype), False))
        self._fields = list(specs)

    def parameters(self, layer: RoutedExperts) -> dict[str, torch.nn.Parameter]:
        return {field: getattr(layer, field) for field in self._fields}

    def experts(self, layer: RoutedExperts) -> Experts:
        return self.container(**{field: value.data for field, value in self.parameters(layer).items()})

    def place(self, layer: RoutedExperts, name: str, slot: Slot, tensor: torch.Tensor) -> None:
        """Copy this rank's share of a checkpoint tensor into its parameter."""
        if self._routed is not None:
            raise LoadError("The experts are repacked for the kernels, so weights cannot be loaded again.")
        self._copy_share(getattr(layer, slot.field).data[slot.within], tensor, slot.split_axis)

    def _copy_share(self, target: torch.Tensor, tensor: torch.Tensor, axis: int | None) -> None:
        share = tensor if axis is None else tensor.chunk(self.moe.tp_size, axis)[self.moe.tp_rank]
        rows = max(1, len(share) * _PIECE_BYTES // share.nbytes)
        for destination, piece in zip(target.split(rows), share.split(rows), strict=True):
            destination.copy_(off_the_file(piece))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if not (self.verified or self._dummy):
            raise LoadError(
                f"The experts of {layer.layer_name} did not come through the mod's loader, so nothing shows "
                "that they are complete. Use a --load-format that reads the safetensors files."
            )
        if self._routed is None:
            self._routed = prepare(
                self.experts(layer), top_k=layer.top_k, max_rows=self._max_rows, self_test=self.verified
            )
            if self.verified and isinstance(self._routed, KernelLayer):
                logger.info_once(
                    "The MoE kernels agree with the reference on this GPU; each layer is checked."
                )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """The routed sum. vLLM adds the shared expert and reduces over the ranks."""
        if self._routed is None:
            raise RuntimeError(f"{layer.layer_name} was run before its weights were processed")
        return self._routed.forward(x, topk_ids, topk_weights, layer.swiglu_limit)


class PackedExpertsConfig(DeepseekV4FP8Config):
    """DeepSeek's FP8 for the dense layers, and a subclass's method for the routed experts."""

    form: ClassVar[Format]
    method: ClassVar[type[PackedExpertsMethod]]

    @classmethod
    def register(cls) -> None:
        register_quantization_config(cls.get_name())(cls)
        models = "sparkserve_mods.deepseek_v4.models"
        ModelRegistry.register_model("DeepseekV4ForCausalLM", f"{models}:DeepseekV4ForCausalLM")
        ModelRegistry.register_model("DSparkDraftModel", f"{models}:DSparkDeepseekV4ForCausalLM")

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
        if problems := check_settings(cls.form, config):
            raise LoadError.listing(cls.form, problems)
        return cls(
            is_checkpoint_fp8_serialized=True, activation_scheme="dynamic", weight_block_size=[128, 128]
        )

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return self.method(layer.moe_config)
        if prefix.endswith(".attn.wo_a") and not self.form.wo_a_is_fp8:
            return UnquantizedLinearMethod()
        return super().get_quant_method(layer, prefix)
