"""Three layers of MiniMax-M3 and its drafter at the published widths, in random int4, and an oracle."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, rms_norm

from sparkserve_mods.packed_kv import reference
from tests.support import tiny_minimax as tiny
from tests.support.tiny_minimax import GROUP, HEAD, LAYERS, VOCAB

SPARSE, EXPERTS, CHOSEN, ROTARY, THETA, EPSILON = (False, True, True), 4, 16, 64, 5e6, 1e-6
"""Every token takes all four experts, so that no rounding changes its route."""


@dataclass(frozen=True)
class Widths:
    hidden: int = 6144
    heads: int = 64
    kv_heads: int = 4
    dense: int = 12288
    expert: int = 3072


class _Weights(dict):
    def __init__(self, widths, device):
        self.widths, self.random = widths, torch.Generator(device).manual_seed(0)

    def normal(self, name, *shape, mean=0.0, spread=1.0, dtype=torch.bfloat16):
        values = torch.randn(shape, generator=self.random, device=self.random.device)
        self[name] = (mean + spread * values).to("cpu", dtype)

    def matrix(self, name, rows, columns, gain=1.0):
        """It multiplies a vector's root mean square by `gain`."""
        size, device = (rows, columns // 8, 8), self.random.device
        codes = torch.randint(1, 16, size, generator=self.random, device=device, dtype=torch.int32)
        self[f"{name}.weight_packed"] = (codes << torch.arange(0, 32, 4, device=device)).sum(-1).int().cpu()
        step = gain / (4.32 * columns**0.5)
        self.normal(f"{name}.weight_scale", rows, columns // GROUP, mean=step, spread=step / 8)
        self[f"{name}.weight_shape"] = torch.tensor([rows, columns])

    def attention(self, name, inputs, kv_heads):
        for letter, heads in (("q", self.widths.heads), ("k", kv_heads), ("v", kv_heads)):
            self.matrix(f"{name}.{letter}_proj", heads * HEAD, inputs)
        self.matrix(f"{name}.o_proj", self.widths.hidden, self.widths.heads * HEAD, 0.5)

    def mlp(self, name, width, leaves=("gate_proj", "up_proj", "down_proj")):
        self.matrix(f"{name}.{leaves[0]}", width, self.widths.hidden)
        self.matrix(f"{name}.{leaves[1]}", width, self.widths.hidden)
        self.matrix(f"{name}.{leaves[2]}", self.widths.hidden, width, 0.2)

    def vocabulary(self, embedding, head):
        self.matrix(embedding, VOCAB, self.widths.hidden, self.widths.hidden**0.5)
        self.matrix(head, VOCAB, self.widths.hidden, 1.5)

    def sizes(self):
        widths = self.widths
        return {"hidden_size": widths.hidden, "num_attention_heads": widths.heads, "rms_norm_eps": EPSILON}


def write_target(folder, widths, device):
    weights, hidden = _Weights(widths, device), widths.hidden
    weights.vocabulary("language_model.model.embed_tokens", "language_model.lm_head")
    weights.normal("language_model.model.norm.weight", hidden, spread=0.1)
    for number, sparse in enumerate(SPARSE):
        layer = f"{LAYERS}.{number}"
        attention, moe = f"{layer}.self_attn", f"{layer}.block_sparse_moe"
        weights.attention(attention, hidden, widths.kv_heads)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights.normal(f"{layer}.{norm}.weight", hidden, spread=0.1)
        for norm in ("q_norm", "k_norm", *(("index_q_norm", "index_k_norm") if sparse else ())):
            weights.normal(f"{attention}.{norm}.weight", HEAD, mean=0.5, spread=0.2)
        if not sparse:
            weights.mlp(f"{layer}.mlp", widths.dense)
            continue
        for letter, heads in (("q", widths.kv_heads), ("k", 1)):
            weights.normal(
                f"{attention}.index_{letter}_proj.weight", heads * HEAD, hidden, spread=hidden**-0.5
            )
        weights.normal(f"{moe}.gate.weight", EXPERTS, hidden, spread=hidden**-0.5, dtype=torch.float32)
        weights.normal(f"{moe}.e_score_correction_bias", EXPERTS, dtype=torch.float32)
        weights.mlp(f"{moe}.shared_experts", widths.expert)
        for expert in range(EXPERTS):
            weights.mlp(f"{moe}.experts.{expert}", widths.expert, ("w1", "w3", "w2"))
    config, _ = tiny.target()
    config["text_config"] |= weights.sizes() | {
        "num_key_value_heads": widths.kv_heads,
        "index_n_heads": widths.kv_heads,
        "index_topk_blocks": CHOSEN,
        "intermediate_size": widths.expert,
        "dense_intermediate_size": widths.dense,
        "num_hidden_layers": len(SPARSE),
        "layer_types": ["minimax_m3_sparse" if sparse else "full_attention" for sparse in SPARSE],
        "mlp_layer_types": ["sparse" if sparse else "dense" for sparse in SPARSE],
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": THETA,
            "partial_rotary_factor": ROTARY / HEAD,
        },
    }
    tokenizer = deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), VOCAB)])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(tiny.write(folder, config, weights))
    return folder


def write_drafter(folder, widths, device):
    """It has a key for every head, as the published one is thought to."""
    weights, hidden = _Weights(widths, device), widths.hidden
    weights.vocabulary("embed_tokens", "lm_head")
    weights.matrix("fc", hidden, 3 * hidden)
    weights.attention("layers.0.self_attn", 2 * hidden, widths.heads)
    weights.mlp("layers.0.mlp", widths.dense)
    norms = ["norm", *(f"fc_norm.{source}" for source in range(3))]
    norms += [f"layers.0.{name}" for name in ("hidden_norm", "input_layernorm", "post_attention_layernorm")]
    for norm in norms:
        weights.normal(f"{norm}.weight", hidden, mean=1.0, spread=0.1)
    config, _ = tiny.drafter()
    config |= weights.sizes() | {"num_key_value_heads": widths.heads, "intermediate_size": widths.dense}
    return tiny.write(folder, config | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, weights)


class Oracle:
    """The target in plain PyTorch, without a cache: each call takes a whole sequence."""

    def __init__(self, folder, device):
        stored, self.weights = load_file(folder / "model.safetensors", str(device)), {}
        for name, tensor in stored.items():
            module, leaf = name.removeprefix("language_model.").rsplit(".", 1)
            if leaf == "weight_packed":
                codes = (tensor[..., None] >> torch.arange(0, 32, 4, device=device).int() & 15).flatten(1) - 8
                scales = stored[name.replace("packed", "scale")].repeat_interleave(GROUP, 1)
                self.weights[module] = codes.bfloat16() * scales
            elif leaf == "weight":
                self.weights[module] = tensor

    @torch.no_grad()
    def logprobs(self, tokens, cache_type, dtype=torch.bfloat16, worst_blocks=False):
        """Of each token but the first. A `cache_type` of None rounds nothing; `worst_blocks` is a mistake."""
        tokens = torch.tensor(tokens, device=self.weights["lm_head"].device)
        x = self.weights["model.embed_tokens"][tokens[:-1]].to(dtype)
        for number, sparse in enumerate(SPARSE):
            layer = f"model.layers.{number}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            blocks = self._blocks(normed, f"{layer}.self_attn", cache_type, worst_blocks) if sparse else None
            x = x + self._attention(normed, f"{layer}.self_attn", cache_type, blocks)
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            x = x + (
                self._moe(normed, f"{layer}.block_sparse_moe")
                if sparse
                else self._mlp(normed, f"{layer}.mlp")
            )
        logits = self._linear(self._norm(x, "model.norm"), "lm_head")
        return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].cpu()

    def _linear(self, x, name):
        return linear(x, self.weights[name].to(x.dtype))

    def _norm(self, x, name):
        return rms_norm(x.float(), x.shape[-1:], 1 + self.weights[name].float(), EPSILON).to(x.dtype)

    def _heads(self, x, name):
        return self._linear(x, f"{name}_proj").unflatten(1, (-1, HEAD)).transpose(0, 1)

    def _rotated(self, x, name):
        heads, half = self._norm(self._heads(x, name).float(), f"{name}_norm"), ROTARY // 2
        speeds = THETA ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(len(x), device=x.device)[:, None] * speeds
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()  # as vLLM stores them
        first, second, rest = heads.split([half, half, HEAD - ROTARY], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

    def _blocks(self, x, name, cache_type, worst):
        queries, keys = self._rotated(x, f"{name}.index_q"), self._rotated(x, f"{name}.index_k")
        keys = reference.round_nvfp4(keys) if cache_type else keys
        return reference.choose_blocks(-queries if worst else queries, keys, CHOSEN, 1)

    def _attention(self, x, name, cache_type, blocks):
        queries, exact = (
            self._rotated(x, f"{name}.q"),
            (self._rotated(x, f"{name}.k"), self._heads(x, f"{name}.v")),
        )
        if cache_type:
            heads = reference.cached_attention(cache_type, queries, *exact, HEAD**-0.5, blocks)
        else:
            heads = reference.attention(queries, exact, exact, HEAD**-0.5, blocks)
        return self._linear(heads.transpose(0, 1).flatten(1).to(x.dtype), f"{name}.o_proj")

    def _mlp(self, x, name, leaves=("gate_proj", "up_proj", "down_proj")):
        gate = self._linear(x, f"{name}.{leaves[0]}").clamp(max=7)
        up = self._linear(x, f"{name}.{leaves[1]}").clamp(-7, 7)
        return self._linear(gate * (1.702 * gate).sigmoid() * (up + 1), f"{name}.{leaves[2]}")

    def _moe(self, x, name):
        scores = self._linear(x.float(), f"{name}.gate").sigmoid()
        shares = (2 * scores / scores.sum(-1, keepdim=True)).T[..., None]
        experts = (self._mlp(x, f"{name}.experts.{expert}", ("w1", "w3", "w2")) for expert in range(EXPERTS))
        routed = sum(share * output for share, output in zip(shares, experts, strict=True))
        return self._mlp(x, f"{name}.shared_experts") + routed.to(x.dtype)
