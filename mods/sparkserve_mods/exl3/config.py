"""The vLLM quantization config for checkpoints in exllamav3's own layout, whatever their architecture."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from sparkserve_mods.exl3.check import METHOD, architecture_problems, has_deepseek_layout, read_inventory
from sparkserve_mods.exl3.experts import Exl3Method
from sparkserve_mods.exl3.inventory import ExpertBlock, Inventory, padded
from sparkserve_mods.exl3.linear import Exl3LinearMethod
from sparkserve_mods.moe import supported
from sparkserve_mods.moe.method import LoadError, unsupported_options

NAME = "exllamav3"
"""What vLLM calls this config. Users and checkpoints say `exl3`, as they say `gptq` for `auto_gptq`."""

LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")
"""Those in which vLLM's default loader reads safetensors files."""

_READ_BY_VLLM = ("kv_b_proj", "wo_a", "wk", "weights_proj", "gate", "router", "shared_expert_gate")
"""Layers whose `.weight` vLLM's own code reads. Where they are EXL3, the load decodes them."""


def checkpoint_inventory(model: str, revision: str | None) -> Inventory:
    """Raises `LoadError` unless every tensor can be served."""
    folder = (
        model
        if Path(model).is_dir()
        else snapshot_download(model, revision=revision, allow_patterns=["*.json", "*.safetensors"])
    )
    inventory = read_inventory(Path(folder))
    if inventory.problems:
        raise LoadError.of(METHOD, inventory.problems)
    return inventory


class BlockMethod(Exl3Method):
    """The method for one block of a checkpoint's experts."""

    def __init__(self, moe: Any, block: ExpertBlock) -> None:
        super().__init__(moe, block.rates, block.codebook, bias=block.bias, width=block.width)
        self.block = block


class ExllamaConfig(QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        self._source: tuple[str, str | None] = ("", None)
        self._depth = 0

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The settings there are averages and history. The headers say what each matrix is."""
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Claim every EXL3 checkpoint not in DeepSeek's layout. A drafter asks for its target's method."""
        if hf_quant_cfg.get("quant_method") != METHOD or user_quant not in (None, METHOD, NAME):
            return None
        own = user_quant != NAME and has_deepseek_layout(hf_config.to_dict(), Path(hf_config.name_or_path))
        return None if own else NAME

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        if problems := architecture_problems(hf_config.to_dict()):
            raise LoadError.of(METHOD, problems)
        self._source = model_name, revision
        self._depth = getattr(hf_config.get_text_config(), "num_hidden_layers", 0)

    @cached_property
    def _inventory(self) -> Inventory:
        """Read by each worker as it builds its first layer, so before any memory is taken."""
        config = get_current_vllm_config()
        problems = unsupported_options(config)
        if (load_format := config.load_config.load_format) not in LOAD_FORMATS:
            problems.append(
                f"--load-format {load_format} is not supported; use one of {', '.join(LOAD_FORMATS)}"
            )
        if problems:
            raise LoadError.of(METHOD, problems)
        return checkpoint_inventory(*self._source)

    @cached_property
    def _tails(self) -> tuple[set[str], set[str]]:
        """How the names of the packed dense matrices end, and those of the unquantized ones."""
        plain = (name.removesuffix(".weight") for name in self._inventory.plain)
        return set(map(_tail, self._inventory.dense)), set(map(_tail, plain))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """A layer that may be packed gets our method, and gives it up if the load shows otherwise."""
        packed, plain = self._tails
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        if isinstance(layer, ParallelLMHead):
            return Exl3LinearMethod(prefix) if self._inventory.has_packed_head else None
        if not isinstance(layer, LinearBase):
            return None
        unquantized = not packed or (_tail(prefix) in plain and _tail(prefix) not in packed)
        if unquantized or prefix.rpartition(".")[2] in _READ_BY_VLLM or layer.params_dtype != torch.bfloat16:
            return UnquantizedLinearMethod()
        return Exl3LinearMethod(prefix)

    def _experts_method(self, layer: RoutedExperts, prefix: str) -> BlockMethod | None:
        """Find the layer's experts by its number, since vLLM's names differ from a checkpoint's."""
        number, words = self._layer_number(prefix), set(prefix.split("."))
        blocks = [
            block for name, block in self._inventory.blocks.items() if self._layer_number(name) == number
        ]
        if not blocks:
            names = (name for name, tensor in self._inventory.plain.items() if len(tensor.shape) > 1)
            if any(self._layer_number(name)[:1] == number[:1] for name in names if _is_of_experts(name)):
                return None
            raise LoadError.of(METHOD, [f"it has no experts for {prefix}"])
        block = max(blocks, key=lambda each: len(words.intersection(each.name.split("."))))
        moe = layer.moe_config
        stored = len(block.rates), block.hidden, block.width, "gate" in block.projections
        wanted = moe.num_experts, padded(moe.hidden_dim), padded(moe.intermediate_size), moe.is_act_and_mul
        problems = supported.count_problems(moe.num_experts, layer.top_k)
        # Some models pad their experts for vLLM's own kernels, so the checkpoint's may be narrower.
        if stored != (*wanted[:2], min(wanted[2], block.width), wanted[3]):
            problems.append(
                f"it holds {_experts_text(*stored)}, and config.json describes {_experts_text(*wanted)}"
            )
        if moe.has_bias != block.bias:
            problems.append(f"its experts have {'a' if block.bias else 'no'} bias, unlike the model's")
        if layer.apply_router_weight_on_input:
            problems.append("the model weights its experts' inputs, and the kernels weight their outputs")
        if problems:
            raise LoadError.of(METHOD, [f"{block.name}: {problem}" for problem in problems])
        return BlockMethod(moe, block)

    def _layer_number(self, name: str) -> tuple[int, ...]:
        """The numbers in a name. A drafter's layers count on from the target's, however it numbers them."""
        words = name.split(".")
        numbers = [int(word) for word in words if word.isdecimal()]
        if numbers and numbers[0] < self._depth and any("mtp" in word for word in words):
            numbers[0] += self._depth
        return tuple(numbers)


def _tail(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _is_of_experts(name: str) -> bool:
    return ".experts." in name or "moe." in name


def _experts_text(count: int, hidden: int, width: int, gated: bool) -> str:
    return f"{count} {'gated' if gated else 'ungated'} experts of {hidden} x {width}"
