"""The vLLM MoE method that serves packed experts through our kernels, for any format and architecture."""

from typing import Any, ClassVar, Protocol, Self

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from sparkserve_mods.moe.activation import Activation
from sparkserve_mods.moe.kernels import KernelLayer
from sparkserve_mods.moe.layer import Layer, prepare
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.tensors import TensorSpec
from sparkserve_mods.shards import Slot, abridge

logger = init_logger(f"vllm.{__name__}")

_PIECE_BYTES = 16 << 20


def off_the_file(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor into ordinary memory.

    A GB10 is reported to read mapped files at 0.1 GB/s, or to hang on them.
    """
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.is_cpu else tensor


class Named(Protocol):
    @property
    def quant_method(self) -> str:
        """The format's name in `config.json`."""


class LoadError(ValueError):
    """The checkpoint cannot be served as it is. Each problem names its tensor or setting."""

    @classmethod
    def listing(cls, form: Named, problems: list[str]) -> Self:
        return cls.of(form.quant_method, problems)

    @classmethod
    def of(cls, quant_method: str, problems: list[str]) -> Self:
        return cls(f"The {quant_method} checkpoint cannot be loaded: {'; '.join(abridge(problems))}")


def unsupported_options(config: VllmConfig) -> list[str]:
    """Options that would bypass packed weights, or fail only after they have been read."""
    parallel, backend = config.parallel_config, config.kernel_config.moe_backend
    return [
        f"{option} is not supported; remove it"
        for option, chosen in (
            ("--enable-expert-parallel", parallel.enable_expert_parallel),
            # Two batches at once would share the kernels' scratch memory.
            ("--enable-dbo" if parallel.enable_dbo else "--ubatch-size", parallel.use_ubatching),
            ("--enable-lora", config.lora_config is not None),
            ("--cpu-offload-gb", config.offload_config.uva.cpu_offload_gb > 0),
            ("--offload-group-size", config.offload_config.prefetch.offload_group_size > 0),
            (f"--moe-backend {backend}", backend in MEGA_MOE_BACKENDS),
        )
        if chosen
    ]


class PackedExpertsMethod(FusedMoEMethodBase):
    """Holds a layer's experts packed, in parameters that are allocated once and filled in place."""

    container: ClassVar[Any]
    """A class of `Experts` whose `specs` takes the count and the two sizes."""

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
        specs = self._specs(num_experts, hidden_size, intermediate_size_per_partition)
        for field, (shape, dtype) in specs.items():
            layer.register_parameter(field, torch.nn.Parameter(torch.empty(shape, dtype=dtype), False))
        self._fields = list(specs)

    def _specs(self, count: int, hidden: int, width: int) -> dict[str, TensorSpec]:
        return self.container.specs(count, hidden, width)

    def parameters(self, layer: RoutedExperts) -> dict[str, torch.nn.Parameter]:
        return {field: getattr(layer, field) for field in self._fields}

    def experts(self, layer: RoutedExperts) -> Experts:
        return self.container(**{field: value.data for field, value in self.parameters(layer).items()})

    def place(self, layer: RoutedExperts, name: str, slot: Slot, tensor: torch.Tensor) -> None:
        """Copy this rank's share of a checkpoint tensor into its parameter."""
        self._require_unpacked()
        self._copy_share(getattr(layer, slot.field).data[slot.within], tensor, slot.split_axis)

    def _require_unpacked(self) -> None:
        if self._routed is not None:
            raise LoadError("The experts are repacked for the kernels, so weights cannot be loaded again.")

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
                self.experts(layer),
                top_k=layer.top_k,
                max_rows=self._max_rows,
                self_test=self.verified,
                activation=self.activation(layer),
            )
            if self.verified and isinstance(self._routed, KernelLayer):
                logger.info_once(
                    "The MoE kernels agree with the reference on this GPU; each layer is checked."
                )

    def activation(self, layer: RoutedExperts) -> Activation:
        return Activation(
            layer.activation.value,
            layer.swiglu_alpha,
            layer.swiglu_beta,
            self.moe.activation_situ_beta,
            self.moe.activation_situ_linear_beta,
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
