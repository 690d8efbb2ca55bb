"""The vLLM method for linear layers and heads that a checkpoint may hold in EXL3."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.model_executor.parameter import ModelWeightParameter

from sparkserve_mods.exl3.dense import Dense, KernelDense, prepare_dense
from sparkserve_mods.exl3.pieces import Matrix, Piece
from sparkserve_mods.exl3.tracing import Collector
from sparkserve_mods.moe.method import LoadError

logger = init_logger(f"vllm.{__name__}")

_LAYERS: WeakValueDictionary[int, Dense] = WeakValueDictionary()
"""By the address of a layer's `exl3_key`. To a compiled graph that is an input like any weight, so equal
layers share their code, and the graph can be cached between runs."""


@torch.library.custom_op("sparkserve::exl3_linear", mutates_args=())
def _exl3_linear(x: torch.Tensor, key: torch.Tensor, outputs: int) -> torch.Tensor:
    return _LAYERS[key.data_ptr()].forward(x)


@_exl3_linear.register_fake
def _(x: torch.Tensor, key: torch.Tensor, outputs: int) -> torch.Tensor:
    return x.new_empty((x.shape[0], outputs))


@register_weight_loader_v2_supported_method
class Exl3LinearMethod(LinearMethodBase):
    """Allocates nothing at first: only the load shows which matrices, at which rates, make up the layer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._embedding: torch.nn.Module | None = None
        self._dense: Dense | None = None
        self.pieces: list[Piece] | None = None
        """Empty for a drafter's head that vLLM replaces with the target's."""

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._outputs, device = sum(output_partition_sizes), torch.empty(0).device
        self.collector = Collector(self._name, self._outputs, input_size_per_partition, device, params_dtype)
        loader = extra_weight_attrs["weight_loader"]
        weight = ModelWeightParameter(
            data=self.collector.placeholder(), input_dim=1, output_dim=0, weight_loader=loader
        )
        layer.register_parameter("weight", weight)

    def tie_weights(self, layer: torch.nn.Module, embed_tokens: torch.nn.Module) -> torch.nn.Module:
        """Wait for the load: exllamav3 writes a head of its own, and its configs used to say "tied"."""
        self._embedding = embed_tokens
        return layer

    def settle(self, layer: torch.nn.Module, *, may_be_absent: bool = False) -> None:
        """Put what was loaded in the placeholder's place. Raises ValueError if that is incomplete."""
        absent = not self.collector.pieces
        if absent and self._embedding is not None:
            layer.quant_method, layer.weight = UnquantizedEmbeddingMethod(), self._embedding.weight
            return
        pieces = [] if absent and may_be_absent else self.collector.in_order()
        self.collector.pieces.clear()
        del layer.weight
        if pieces and not any(isinstance(piece, Matrix) for piece in pieces):
            head = isinstance(layer, ParallelLMHead)
            layer.quant_method = UnquantizedEmbeddingMethod() if head else UnquantizedLinearMethod()
            layer.weight = torch.nn.Parameter(pieces[0], requires_grad=False)
        else:
            self.pieces = pieces
            layer.exl3_key = torch.nn.Parameter(
                torch.zeros(1, device=self.collector.device), requires_grad=False
            )

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if self.pieces is None:
            raise LoadError(
                f"{self._name} did not come through the mod's loader. "
                "Use a --load-format that reads the safetensors files."
            )
        if self.pieces and self._dense is None:
            self._dense = prepare_dense(self.pieces, layer.exl3_key.device)
            _LAYERS[layer.exl3_key.data_ptr()] = self._dense
            if isinstance(self._dense, KernelDense):
                logger.info_once(
                    "The dense EXL3 kernels agree with the reference on this GPU; each layer is checked."
                )

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._dense is None:
            raise RuntimeError(f"{self._name} was run without weights")
        out = torch.ops.sparkserve.exl3_linear(x.reshape(-1, x.shape[-1]), layer.exl3_key, self._outputs)
        out = out.view(*x.shape[:-1], self._outputs)
        return out if bias is None else out + bias
