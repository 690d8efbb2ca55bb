"""Tiny MiniMax-M3 and EAGLE-3 checkpoints, packed by compressed-tensors as the published ones are."""

import json
from functools import cache

import torch
from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
from safetensors.torch import save_file

HIDDEN, HEAD, HEADS, KV_HEADS, VOCAB, WIDE, EXPERTS, GROUP = 256, 128, 8, 2, 512, 512, 4, 128
LAYERS = "language_model.model.layers"
SPARSE_ATTENTION = f"{LAYERS}.1.self_attn"
OPEN, CLOSE, END, TAG = "<mm:think>", "</mm:think>", "[e~[", "]<]minimax[>["


@cache
def tokenizer():
    """One token for each byte, and MiniMax-M3's markers."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([OPEN, CLOSE, TAG, "<tool_call>", "</tool_call>"])
    backend.add_special_tokens(["]~b]"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)


def _quantization(ignore=()):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    targets = {"group_0": "Linear", "group_embed": "re:.*embed_tokens$", "group_lmhead": "re:.*lm_head$"}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {
            name: {"targets": [target], "weights": weights} for name, target in targets.items()
        },
        "ignore": list(ignore),
    }


def packed(name, rows, columns):
    return {
        f"{name}.weight_packed": pack_to_int32(torch.randint(-8, 8, (rows, columns), dtype=torch.int8), 4),
        f"{name}.weight_scale": (torch.rand(rows, columns // GROUP) / 64 + 0.01).bfloat16(),
        f"{name}.weight_shape": torch.tensor([rows, columns]),
    }


def dequantized(values, scales):
    integers = unpack_from_int32(values, 4, torch.Size([len(values), values.shape[1] * 8]))
    return (integers.float() * scales.float().repeat_interleave(GROUP, dim=1)).bfloat16()


def _plain(name, *shape):
    return {f"{name}.weight": torch.randn(shape).bfloat16()}


def _mlp(name, gate="gate_proj", up="up_proj", down="down_proj"):
    widening = packed(f"{name}.{gate}", WIDE, HIDDEN) | packed(f"{name}.{up}", WIDE, HIDDEN)
    return widening | packed(f"{name}.{down}", HIDDEN, WIDE)


def _layer(name, width=HIDDEN):
    tensors = packed(f"{name}.self_attn.o_proj", HIDDEN, HEADS * HEAD)
    for letter, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        tensors |= packed(f"{name}.self_attn.{letter}_proj", heads * HEAD, width)
    for norm in ("input_layernorm", "post_attention_layernorm"):
        tensors |= _plain(f"{name}.{norm}", HIDDEN)
    return tensors


_SHAPE = {
    "hidden_size": HIDDEN,
    "head_dim": HEAD,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCAB,
    "intermediate_size": WIDE,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def target():
    """A dense layer, then one with sparse attention and experts."""
    torch.manual_seed(3)
    tensors = packed("language_model.model.embed_tokens", VOCAB, HIDDEN)
    tensors |= packed("language_model.lm_head", VOCAB, HIDDEN) | _plain("language_model.model.norm", HIDDEN)
    for layer in (f"{LAYERS}.0", f"{LAYERS}.1"):
        tensors |= _layer(layer) | _plain(f"{layer}.self_attn.q_norm", HEAD)
        tensors |= _plain(f"{layer}.self_attn.k_norm", HEAD)
    for letter, heads in (("q", KV_HEADS), ("k", 1)):
        tensors |= _plain(f"{SPARSE_ATTENTION}.index_{letter}_proj", heads * HEAD, HIDDEN)
        tensors |= _plain(f"{SPARSE_ATTENTION}.index_{letter}_norm", HEAD)
    moe = f"{LAYERS}.1.block_sparse_moe"
    tensors |= _mlp(f"{LAYERS}.0.mlp") | _mlp(f"{moe}.shared_experts")
    tensors[f"{moe}.gate.weight"] = torch.randn(EXPERTS, HIDDEN)
    tensors[f"{moe}.e_score_correction_bias"] = torch.randn(EXPERTS)
    for expert in range(EXPERTS):
        tensors |= _mlp(f"{moe}.experts.{expert}", "w1", "w3", "w2")
    text = _SHAPE | {
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "mlp_layer_types": ["dense", "sparse"],
        "dense_intermediate_size": WIDE,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "index_n_heads": KV_HEADS,
    }
    config = {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": {"num_hidden_layers": 1},
        "quantization_config": _quantization(["re:.*index_.*proj.*", r"re:.*\.gate$", "re:.*vision_tower.*"]),
    }
    return config, tensors


def drafter():
    torch.manual_seed(4)
    tensors = packed("embed_tokens", VOCAB, HIDDEN) | packed("lm_head", VOCAB, HIDDEN)
    tensors |= packed("fc", HIDDEN, 3 * HIDDEN) | _layer("layers.0", 2 * HIDDEN) | _mlp("layers.0.mlp")
    tensors |= _plain("layers.0.hidden_norm", HIDDEN) | _plain("norm", HIDDEN)
    for source in range(3):
        tensors |= _plain(f"fc_norm.{source}", HIDDEN)
    config = _SHAPE | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "fc_norm": True,
        "quantization_config": _quantization(),
    }
    return config, tensors


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    tokenizer().save_pretrained(folder)
    return folder


_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


def share(tensors, name, rank, ranks):
    """What the parameter `name` must hold on one rank, worked out from the checkpoint without vLLM."""
    module, leaf = name.rsplit(".", 1)
    parent, _, kind = module.rpartition(".")

    def part(source, dim=0):
        if kind == "qkv_proj" and not source.endswith(f".q_proj.{leaf}") and ranks > KV_HEADS:
            return tensors[source].chunk(KV_HEADS)[rank * KV_HEADS // ranks]
        return tensors[source].chunk(ranks, dim)[rank]

    if leaf == "index_weight":
        return torch.cat([part(f"{parent}.index_q_proj.weight"), tensors[f"{parent}.index_k_proj.weight"]])
    if kind in _FUSED:
        return torch.cat([part(f"{parent}.{source}.{leaf}") for source in _FUSED[kind]])
    if kind == "routed_experts":
        matrix, stored = leaf.split("_", 1)
        sources, dim = (("w1", "w3"), 0) if matrix == "w13" else (("w2",), 1)
        experts = (
            [part(f"{parent}.{e}.{source}.{stored}", dim) for source in sources] for e in range(EXPERTS)
        )
        return torch.stack([torch.cat(parts) for parts in experts])
    if kind in ("embed_tokens", "lm_head"):
        return part(name)
    return part(name, 1) if kind in ("o_proj", "down_proj") else tensors[name]
