"""vLLM quantization methods that stand in front of a layer's own, and act once its weights are loaded."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from sparkserve_mods.lean import block_fp8
from sparkserve_mods.lean.product import PackedMatrix, prepare
from sparkserve_mods.lean.program import TILE_ROWS

logger = init_logger(f"vllm.{__name__}")


class _InFront(QuantizeMethodBase):
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def create_weights(self, layer: nn.Module, *arguments: Any, **options: Any) -> None:
        self.stock.create_weights(layer, *arguments, **options)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.stock.apply(layer, x, bias)


class PackedCopy(_InFront):
    """Multiplies short batches with a rounded copy of the weights.

    Long batches are bound by arithmetic, where FP8 is twice as fast, so they keep the released weights.
    """

    packed: PackedMatrix

    def __init__(self, stock: Any, bits: int, all_batches: bool) -> None:
        super().__init__(stock)
        self.bits, self._all_batches = bits, all_batches

    def serves(self, rows: int) -> bool:
        return self._all_batches or rows <= TILE_ROWS

    def pack(self, layer: nn.Module) -> None:
        def rows(part: slice) -> Tensor:
            if layer.weight.dtype != torch.float8_e4m3fn:
                return layer.weight.data[part]
            return block_fp8.expand(layer.weight.data, layer.weight_scale_inv.data, part)

        real_weights = get_current_vllm_config().load_config.load_format != "dummy"
        parts = getattr(layer, "n_local_groups", 1)
        self.packed = prepare(rows, layer.weight.shape, self.bits, parts=parts, self_test=real_weights)
        if real_weights:
            logger.info_once("The dense kernels agree with the reference on this GPU; each layer is checked.")

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        self.pack(layer)  # first, because DeepGEMM reorders the scales
        self.stock.process_weights_after_loading(layer)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None and self.serves(len(x)):
            return self.packed.multiply(x)
        return super().apply(layer, x, bias)


class BackToFp8(_InFront):
    """Returns a layer that was stored in bfloat16 to the block FP8 in which it was released."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        plain = layer.weight.data
        outputs, inputs = plain.shape
        with torch.device(plain.device):
            sizes = (inputs, [outputs], layer.input_size, layer.output_size)
            self.create_weights(layer, *sizes, plain.dtype, weight_loader=layer.weight_loader)
        values, scales = block_fp8.shrink(plain)
        layer.weight.data.copy_(values)
        layer.weight_scale_inv.data.copy_(scales)
        if (block_fp8.expand(values, scales) != plain).any():
            logger.warning_once(
                "This checkpoint's wo_a holds values that FP8 does not, so they are rounded. "
                "LEAN_STEP=false keeps them as they are."
            )
        self.stock.process_weights_after_loading(layer)
