"""Transformers' DeepSeek V4 in float32, on a random checkpoint's dequantized weights."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from sparkserve_mods.moe import reference
from sparkserve_mods.selftest.checkpoint import Checkpoint
from sparkserve_mods.selftest.configs import Config

_FP8_MAX = 448
_INPUT_GROUP, _CACHE_GROUP = 128, 64
_ROWS_AT_ONCE = 512
_OF_THE_TEXT_MODEL = re.compile(r"(?!mtp\.|vision\.|aligner\.|image_|.*\.bias_vl$)")
_whole_attention = modeling_deepseek_v4.eager_attention_forward


class _PackedExperts(torch.nn.Module):
    """256 real experts in float32 would take 26 GB a layer, so each is dequantized when it is used."""

    packed: reference.Experts
    twins: torch.Tensor
    """For each of the layer's experts, its number among the distinct ones."""

    def __init__(self, config: DeepseekV4Config) -> None:
        super().__init__()
        self.limit = config.swiglu_limit
        self.gate_up_proj, self.down_proj = torch.empty(1), torch.empty(1)  # Transformers initialises these

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return reference.forward(self.packed, x, self.twins[ids % len(self.twins)], weights, self.limit)


def load_model(
    config: Config,
    tensors: Mapping[str, torch.Tensor],
    experts: Sequence[reference.Experts],
    kept: Sequence[int] | None = None,
) -> DeepseekV4ForCausalLM:
    """Transformers maps DeepSeek's names itself, so no table of ours stands between the two models.

    `kept` are the stored experts that the layers have, if not all.
    """
    quantized = ("quantization_config", "expert_dtype", "torch_dtype")
    plain = DeepseekV4Config.from_dict({key: config[key] for key in config if key not in quantized})
    # Transformers loads through the CPU's memory, which the two largest tensors are spared.
    large = ("embed.weight", "head.weight")
    state = {**tensors, **{name: torch.zeros(1).expand(tensors[name].shape) for name in large}}
    with patch.object(modeling_deepseek_v4, "DeepseekV4Experts", _PackedExperts):
        model, report = DeepseekV4ForCausalLM.from_pretrained(
            None, config=plain, state_dict=state, dtype=torch.float32, output_loading_info=True
        )
    if any(report.values()):
        raise ValueError(f"Transformers does not load the random checkpoint whole: {report}")
    model.model.embed_tokens.weight, model.lm_head.weight = (
        torch.nn.Parameter(tensors[name]) for name in large
    )
    stored = torch.tensor(kept or range(config["n_routed_experts"]), device=experts[0].device)
    for layer, packed in zip(model.model.layers, experts, strict=True):
        layer.mlp.experts.packed, layer.mlp.experts.twins = packed, stored % packed.count
    return model.to(experts[0].device).requires_grad_(False)


def load_target(checkpoint: Checkpoint) -> DeepseekV4ForCausalLM:
    tensors = checkpoint.dense(_OF_THE_TEXT_MODEL.match)
    for layer in range(checkpoint.config["num_hash_layers"]):
        tensors.pop(f"layers.{layer}.ffn.gate.bias", None)  # unused, and only beside a vision tower
    layers = range(checkpoint.config["num_hidden_layers"])
    return load_model(checkpoint.config, tensors, [checkpoint.experts[f"layers.{n}."] for n in layers])


def logprobs(model: DeepseekV4ForCausalLM, sequences: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """For each sequence, the logprob of every token but the first."""
    rows = [torch.tensor(tokens, device=model.device) for tokens in sequences]
    # Padding comes last, so it changes nothing.
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    with patch.object(modeling_deepseek_v4, "eager_attention_forward", _attention_in_parts):
        hidden = model.model(batch, use_cache=False).last_hidden_state

    def of_next(states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return model.lm_head(states).log_softmax(-1).gather(1, tokens[:, None])[:, 0]

    return [
        torch.cat(
            [*map(of_next, states[: len(row) - 1].split(_ROWS_AT_ONCE), row[1:].split(_ROWS_AT_ONCE))]
        ).cpu()
        for row, states in zip(rows, hidden, strict=True)
    ]


def _attention_in_parts(
    module: Any, query: torch.Tensor, key: Any, value: Any, mask: torch.Tensor, **options: Any
) -> tuple[torch.Tensor, None]:
    """All the scores of a long prompt at once would take more memory than the rest of the self-test."""
    parts = zip(query.split(_ROWS_AT_ONCE, 2), mask.split(_ROWS_AT_ONCE, 2), strict=True)
    return torch.cat(
        [_whole_attention(module, rows, key, value, own, **options)[0] for rows, own in parts], 1
    ), None


def round_to_fp8(x: torch.Tensor, group: int = _INPUT_GROUP) -> torch.Tensor:
    """Round to E4M3 with a power-of-two scale for each group, as DeepGEMM's inputs and the KV cache are."""
    groups = x.unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / _FP8_MAX).log2().ceil().exp2()
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def fp8_rounding(model: DeepseekV4ForCausalLM, checkpoint: Checkpoint) -> ExitStack:
    """While this is open, the model rounds the inputs of its FP8 layers, and its keys and values."""
    fp8_layer = re.compile(r"(self_attn\.(q_a|kv|o_a|o_b)|q_b|shared_experts\.\w+)_proj$")
    rope = checkpoint.config["qk_rope_head_dim"]

    def as_cached(_: Any, __: Any, kv: torch.Tensor) -> torch.Tensor:
        return torch.cat([round_to_fp8(kv[..., :-rope], _CACHE_GROUP), kv[..., -rope:]], -1)

    hooks = ExitStack()
    for name, module in model.named_modules():
        if fp8_layer.search(name):
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: round_to_fp8(inputs[0])))
        elif name.endswith("kv_norm") and "indexer" not in name:
            hooks.enter_context(module.register_forward_hook(as_cached))
    return hooks


def planted_mistake(model: DeepseekV4ForCausalLM, layer: int = -1) -> ExitStack:
    """While this is open, one layer gives each token to the neighbours of its experts."""
    hooks, experts = ExitStack(), model.model.layers[layer].mlp.experts
    hooks.enter_context(experts.register_forward_pre_hook(lambda _, call: (call[0], call[1] + 1, call[2])))
    return hooks
