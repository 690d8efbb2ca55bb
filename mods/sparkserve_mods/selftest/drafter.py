"""The DSpark drafter in float32, made of Transformers' DeepSeek V4 layers.

A draft is a block of the last token and noise tokens. It attends to all of itself, and to the window of
context before it, whose keys come from the target's hidden states.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DeepseekV4ForCausalLM

from sparkserve_mods.selftest.checkpoint import DRAFT_HEAD, DRAFTER_LAYERS, Checkpoint
from sparkserve_mods.selftest.oracle import load_model

_LAST = f"mtp.{DRAFTER_LAYERS - 1}."


@dataclass(frozen=True)
class Draft:
    position: int
    """Of the last token before the draft."""
    tokens: list[int]
    logits: torch.Tensor
    """`[tokens, vocabulary]`, before the temperature. Minus infinity for a token that is no candidate."""


class DrafterOracle:
    def __init__(self, checkpoint: Checkpoint, target: DeepseekV4ForCausalLM) -> None:
        self._config, self._target, kept = checkpoint.config, target, checkpoint.kept
        dense = checkpoint.dense(lambda name: name.startswith("mtp.") and not name.endswith(".bias_vl"))
        head = dense.get(DRAFT_HEAD, target.lm_head.weight.data)
        tensors = {"embed.weight": target.model.embed_tokens.weight.data, "head.weight": head}
        for name, tensor in dense.items():
            if name.startswith((f"{_LAST}norm", f"{_LAST}hc_head")):
                tensors[name.removeprefix(_LAST)] = tensor
            elif re.match(r"mtp\.\d+\.(attn|ffn|hc_)", name):
                tensors["layers" + name.removeprefix("mtp")] = (
                    tensor[kept] if kept and ".gate." in name else tensor
                )
        layers = range(DRAFTER_LAYERS)
        shape = {"num_hidden_layers": len(layers), "num_hash_layers": 0, "compress_ratios": [0] * len(layers)}
        shape["n_routed_experts"] = len(kept) if kept else self._config["n_routed_experts"]
        experts = [checkpoint.experts[f"mtp.{n}."] for n in layers]
        self.model = load_model(self._config | shape, tensors, experts, kept)
        self._combine, self._norm = dense["mtp.0.main_proj.weight"], dense["mtp.0.main_norm.weight"]
        self._markov = [dense[f"{_LAST}markov_head.markov_w{n}.weight"] for n in (1, 2)]

    def logprobs(self, tokens: Sequence[int], drafts: Sequence[Draft]) -> torch.Tensor:
        """`[drafts, tokens, vocabulary]` for drafts that lie more than a window into `tokens`."""
        device, window, length = self.model.device, self._config["sliding_window"], len(drafts[0].tokens)
        sequence = torch.tensor(tokens, device=device)
        anchors = torch.tensor([draft.position for draft in drafts], device=device)
        positions = anchors[:, None] + torch.arange(-window, length, device=device)
        context = self._context(sequence)[positions[:, :window]]
        # The window's rows only carry keys. What the layers compute for them is dropped.
        ids = torch.full_like(positions, self._config["dspark_noise_token_id"])
        ids[:, window] = sequence[anchors]
        everything = torch.zeros(len(drafts), 1, window + length, window + length, device=device)

        def with_context(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            return torch.cat([context, inputs[0][:, window:]], 1)

        with ExitStack() as hooks:
            for layer in self.model.model.layers:
                hooks.enter_context(
                    layer.self_attn.kv_proj.register_forward_pre_hook(with_context, prepend=True)
                )
            hidden = self.model.model(ids, everything, positions, use_cache=False).last_hidden_state
        drafted = torch.tensor([draft.tokens for draft in drafts], device=device)
        previous = torch.cat([sequence[anchors, None], drafted[:, :-1]], 1)
        bias = self._markov[0][previous] @ self._markov[1].T
        return (self.model.lm_head(hidden[:, window:]) + bias).log_softmax(-1).cpu()

    def _context(self, sequence: torch.Tensor) -> torch.Tensor:
        """What the drafter sees of each position: the target's chosen layers, averaged over streams."""
        states: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for number in self._config["dspark_target_layer_ids"]:
                layer = self._target.model.layers[number]
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, out: states.append(out[0].mean(1)))
                )
            self._target.model(sequence[None], use_cache=False)
        combined = torch.cat(states, -1) @ self._combine.T
        return torch.rms_norm(combined, self._norm.shape, self._norm, self.model.config.rms_norm_eps)
