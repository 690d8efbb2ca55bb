"""Undoes the changes that exllamav3 makes to a checkpoint's names, so that vLLM's loaders know them."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch

_SPLIT_FROM_FUSED = re.compile(r"(.+)\.([qkv])_proj\.(weight|bias)")
_FUSED_FROM_SPLIT = re.compile(r"(.+)\.(qkv_proj|conv1d)\.weight")
_SCORE_BIAS = "e_score_correction_bias"


class Names:
    def __init__(self, stored: Collection[str], parameters: Collection[str], config: Any) -> None:
        """`stored` has the checkpoint's names, with `.weight` for each matrix."""
        self._stored = stored
        self._fused = _cut_matrices(config)
        self._waiting: dict[str, torch.Tensor] = {}
        self._score_bias_in_gate = any(name.endswith(f".gate.{_SCORE_BIAS}") for name in parameters)

    def original(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that the unquantized checkpoint has in this one's place."""
        if whole := self._whole_of(name):
            fused, parts = whole
            self._waiting[name] = tensor[: parts[name]]
            if parts.keys() <= self._waiting.keys():
                yield fused, torch.cat([self._waiting.pop(part) for part in parts])
            return
        if match := _SPLIT_FROM_FUSED.fullmatch(name):
            # A vision tower's qkv is cut in three. Usually the unquantized original is kept as well.
            attention, letter, part = match.groups()
            if f"{attention}.qkv.weight" in self._stored:
                return
            if "visual." in attention and attention.endswith(".attn"):
                name = f"{attention}.{letter}.{part}"
        elif match := _FUSED_FROM_SPLIT.fullmatch(name):
            # In Kimi's linear attention, which GLM and Ling share, q, k and v are joined.
            attention, leaf = match.groups()
            if f"{attention}.A_log" in self._stored and f"{attention}.qkv_proj.weight" in self._stored:
                for letter, third in zip("qkv", tensor.chunk(3), strict=True):
                    yield f"{attention}.{letter}_{leaf.removeprefix('qkv_')}.weight", third
                return
        elif name.endswith(f".gate.{_SCORE_BIAS}") and not self._score_bias_in_gate:
            name = name.replace(f".gate.{_SCORE_BIAS}", f".{_SCORE_BIAS}")
        yield name, tensor

    def _whole_of(self, name: str) -> tuple[str, dict[str, int]] | None:
        """The matrix from which exllamav3 cut this one, and the outputs of each of its parts."""
        for fused, leaves in self._fused.items():
            for leaf in leaves:
                if name.endswith(f".{leaf}.weight"):
                    parent = name.removesuffix(f"{leaf}.weight")
                    return f"{parent}{fused}.weight", {
                        f"{parent}{key}.weight": n for key, n in leaves.items()
                    }
        return None


def _cut_matrices(config: Any) -> dict[str, dict[str, int]]:
    """The matrices that vLLM takes only whole, and the outputs of each part that exllamav3 makes."""
    if hasattr(config, "o_groups"):  # DeepSeek V4
        return {"wo_a": {f"wo_a.slice.{group}": config.o_lora_rank for group in range(config.o_groups)}}
    if config.model_type != "phi3":
        return {}
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    return {
        "qkv_proj": {"q_proj": queries, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": dict.fromkeys(("gate_proj", "up_proj"), config.intermediate_size),
    }
