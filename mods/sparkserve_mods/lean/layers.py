"""Chooses the layers of DeepSeek V4 that get smaller weights, and puts those in vLLM's way."""

import os
import re
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.platforms import current_platform

from sparkserve.base.paths import shipped
from sparkserve_mods.lean.levers import DRAFTER_BITS, FINE_BITS, RELEASED_BITS, Levers, read_levers
from sparkserve_mods.lean.methods import BackToFp8, PackedCopy

logger = init_logger(f"vllm.{__name__}")

# The other layers are small, or make discrete choices. Rounded shared experts cost the most for their gain.
_PROJECTION = re.compile(r"\.attn\.(wq_b|wo_a|wo_b)$")
_FINE = re.compile(r"^lm_head$|\.attn\.compressor\.fused_wkv_wgate$")


def slim_target(model: nn.Module, config: VllmConfig) -> None:
    """Prepare a model that has just been built. Its layers are rounded when their weights are processed."""
    levers = _levers()
    for name, layer in model.named_modules():
        if levers.lean_step and name.endswith(".attn.wo_a") and layer.weight.dtype == torch.bfloat16:
            layer.quant_method = BackToFp8(Fp8LinearMethod(config.quant_config))
        if levers.lossy and _PROJECTION.search(name):
            _attach(layer, levers.dense_bits, levers)
        elif levers.lossy and _FINE.search(name) and hasattr(layer, "quant_method"):
            _attach(layer, FINE_BITS, levers)
    if levers.lossy:
        logger.warning_once(
            "DENSE_BITS=%d rounds the attention projections, which changes the answers. "
            "%s says how to measure by how much.",
            levers.dense_bits,
            shipped("docs/speed.md"),
        )


def slim_drafter(model: nn.Module) -> None:
    """Likewise for the drafter, whose rounding can change the speed but not the answers."""
    levers = _levers()
    model.is_lean = levers.lean_step
    for layer in model.modules() if levers.lean_step else ():
        if isinstance(layer, LinearBase) and layer.weight.dtype == torch.float8_e4m3fn:
            _attach(layer, DRAFTER_BITS, levers)


def with_packed_copy(head: nn.Module, bits: int) -> nn.Module:
    """A second view of a loaded head, which shares its weights and has a packed copy of its own."""
    view = copy(head)
    if isinstance(view.quant_method, PackedCopy):
        view.quant_method = view.quant_method.stock
    _attach(view, bits, _levers()).pack(view)
    return view


def _levers() -> Levers:
    """The CPU engine has no use for the savings, and no kernel for rounded weights."""
    levers = read_levers(os.environ)
    if current_platform.is_cuda():
        return levers
    if levers.lossy:
        raise ValueError(f"DENSE_BITS={levers.dense_bits} needs a GPU; on a CPU, leave it at {RELEASED_BITS}")
    return Levers()


def _attach(layer: nn.Module, bits: int, levers: Levers) -> PackedCopy:
    method = layer.quant_method = PackedCopy(layer.quant_method, bits, levers.all_batches)
    # These two kinds of layer go round their method.
    if hasattr(layer, "grouped_forward"):
        layer.grouped_forward = partial(_grouped_forward, layer, layer.grouped_forward)
    elif type(layer).__name__ == "DeepseekV4CompressorKVScoreLinear":
        layer.forward = partial(_float32_forward, method, layer.forward)
    return method


def _grouped_forward(layer: nn.Module, stock: Any, o: Tensor, *arguments: Any, **options: Any) -> Tensor:
    if not layer.quant_method.serves(len(o)):
        return stock(o, *arguments, **options)
    shape = {name: options[name] for name in ("n_groups", "heads_per_group", "nope_dim", "rope_dim")}
    return layer.quant_method.packed.multiply(layer.grouped_input(o, *arguments, **shape))


def _float32_forward(method: PackedCopy, stock: Any, x: Tensor) -> Tensor:
    return method.packed.multiply(x, torch.float32) if method.serves(len(x)) else stock(x)
