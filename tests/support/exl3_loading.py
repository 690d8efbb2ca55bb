"""Loads any architecture on the simulated Spark, and gives its weights as an unquantized model has them."""

import io
import logging
import sys
from dataclasses import dataclass
from unittest.mock import MagicMock, patch

import torch

from tests.support import simulated_spark


@dataclass
class Weights:
    values: dict
    """By parameter name. Packed weights are dequantized."""
    packed: set
    """The names of those."""
    warnings: list


def load_weights(spark, folder, *flags, rank=0, ranks=1, drafter=False):
    cluster = [f"--tensor-parallel-size={ranks}", f"--nnodes={ranks}"] if ranks > 1 else []
    argv = ["vllm", "serve", str(folder), "--max-model-len=256", "--enforce-eager", *cluster, *flags]
    values, *rest = spark.submit(simulated_spark._plainly, _load, argv, rank, drafter).result()
    return Weights(torch.load(io.BytesIO(values)), *rest)


def _load(argv, rank, drafter):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.models.utils import get_draft_quant_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    sys.modules["vllm._flashkda_C"] = MagicMock()  # It links against the driver.
    config = simulated_spark._engine_config(argv)
    config.kernel_config.enable_jit_warmup = False
    model_config = config.speculative_config.draft_model_config if drafter else config.model_config
    if drafter and config.speculative_config.method == "dspark":
        config.quant_config = get_draft_quant_config(config)
    loader = get_model_loader(config.load_config)
    with (
        patch.multiple(
            parallel_state, **simulated_spark._groups(rank, config.parallel_config.tensor_parallel_size)
        ),
        patch.multiple(torch.cuda, Stream=MagicMock, Event=MagicMock),
        patch.object(torch.accelerator, "current_device_index", lambda: 0),
        patch.object(torch.ops, "_C", MagicMock()),
        patch.object(torch.ops, "_flashkda_C", MagicMock(get_workspace_size=lambda *_: 1)),
        patch.object(type(current_platform), "device_type", "cpu"),
        patch.object(type(current_platform), "current_device", lambda *_: torch.device("cpu"), create=True),
        patch.object(logging.getLogger("vllm.sparkserve_mods.exl3.loader"), "warning") as warning,
        set_current_vllm_config(config),
        set_default_torch_dtype(model_config.dtype),
    ):
        with torch.device("cpu"):
            model = loader.create_model(config, model_config)
        loader.load_weights(model, model_config)
    values, packed = _unpacked(model)
    saved = io.BytesIO()
    torch.save(values, saved)
    return saved.getvalue(), packed, [call.args[0] % call.args[1:] for call in warning.call_args_list]


def _unpacked(model):
    from sparkserve_mods.exl3.config import BlockMethod
    from sparkserve_mods.exl3.linear import Exl3LinearMethod
    from sparkserve_mods.exl3.pieces import joined_weight

    values = {name: each.data.as_subclass(torch.Tensor).float() for name, each in model.named_parameters()}
    packed = {}
    for prefix, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, Exl3LinearMethod):
            del values[f"{prefix}.exl3_key"]
            packed |= {f"{prefix}.weight": joined_weight(method.pieces)} if method.pieces else {}
        elif isinstance(method, BlockMethod):
            experts = method.experts(layer)
            own = {field: values.pop(f"{prefix}.{field}") for field in method.parameters(layer)}
            *inner, down = map(torch.stack, zip(*map(experts.dequantize, range(experts.count)), strict=True))
            packed |= {f"{prefix}.w13_weight": torch.stack(inner, 1), f"{prefix}.w2_weight": down}
            packed |= {f"{prefix}.{field}": value for field, value in own.items() if field.endswith("bias")}
    return values | packed, set(packed)


def assert_equal_to_stock(spark, tiny, *flags, **where):
    """Every weight of the packed model is what vLLM alone loads from the dequantized twin."""
    found, stock = (
        load_weights(spark, folder, *flags, **where) for folder in (tiny.packed, tiny.dequantized)
    )
    for values in (found.values, stock.values) if where.get("drafter") else ():
        for name in [name for name in values if name.endswith(("embed_tokens.weight", "head.weight"))]:
            del values[name]  # vLLM replaces these with the target's
    assert found.values.keys() == stock.values.keys(), found.values.keys() ^ stock.values.keys()
    for name, expected in stock.values.items():
        value = found.values[name]
        if "experts.w" in name and name in found.packed:
            value = _as_stock_experts(name, value, expected, interleaved="bias" in "".join(found.packed))
        torch.testing.assert_close(
            value, expected, rtol=2**-7, atol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
        )
    return found


def _as_stock_experts(name, value, expected, interleaved):
    """Without the padding, and with gate and up in one axis."""
    if ".w13_" not in name:
        return value[tuple(map(slice, expected.shape))]
    value = value[:, :, : expected.shape[1] // value.shape[1]]
    value = (value.transpose(1, 2) if interleaved else value).flatten(1, 2)
    return value[tuple(map(slice, expected.shape))]
