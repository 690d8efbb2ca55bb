"""A tiny DeepSeek-V4.1 checkpoint that holds only the Engram layers' tensors."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

LAYERS, HIDDEN, DIM, HEADS, WORDS, ROWS = (1, 2), 512, 256, 24, 200, (6000, 9000)

TEXT_CONFIG = {
    "model_type": "deepseek_v41_text",
    "vocab_size": 256,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 8,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "rms_norm_eps": 1e-20,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 256,
    },
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "sliding_window": 128,
    "compress_ratios": [0, 0, 2, 1, 0, 0, 0],
    "compress_rope_theta": 160000,
    "kv_source_layer_ids": [2, 3],
    "index_source_layer_ids": [2, 3],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "engram_layer_ids": LAYERS,
    "engram_num_embeddings": ROWS,
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 150,
    "engram_n_heads": HEADS // 3,
    "engram_head_dim": DIM,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": WORDS,
    "num_nextn_predict_layers": 3,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 255,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 8,
    "dspark_num_experts_per_tok": 3,
}


def _scales(*shape):
    return torch.randint(110, 140, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def _fp8(*shape):
    codes = torch.randint(0, 256, shape, dtype=torch.uint8)
    return torch.where(codes & 127 == 127, 0, codes).view(torch.float8_e4m3fn)  # 127 and 255 are NaN


def write(folder, *, mxfp4=False):
    """One file for each layer, as in the published checkpoint. Returns the tensors."""
    torch.manual_seed(41)
    tensors, files = {}, {}
    for layer, rows in zip(LAYERS, ROWS, strict=True):
        values = torch.randint(0, 256, (rows, DIM // 2), dtype=torch.uint8) if mxfp4 else _fp8(rows, DIM)
        leaves = {
            "embed.weight": values,
            "embed.scale": _scales(rows, DIM // 32),
            "wkv.weight": _fp8(5 * HIDDEN, HEADS * DIM),
            "wkv.scale": _scales(5 * HIDDEN // 32, HEADS * DIM // 32),
            "q_weight": torch.randn(4, HIDDEN).bfloat16(),
            "k_weight": torch.randn(4, HIDDEN).bfloat16(),
        }
        shard = {f"layers.{layer}.engram.{leaf}": tensor for leaf, tensor in leaves.items()}
        save_file(shard, folder / f"model-{layer}.safetensors")
        tensors |= shard
        files |= dict.fromkeys(shard, f"model-{layer}.safetensors")
    _describe(folder, files, mxfp4)
    return tensors


def write_hollow(folder):
    """Only the tables, as long as `TEXT_CONFIG` says, in sparse files that take no space."""
    files = {}
    for layer, rows in zip(LAYERS, TEXT_CONFIG["engram_num_embeddings"], strict=True):
        header, end = {}, 0
        for leaf, dtype, width in (("weight", "F8_E4M3", DIM), ("scale", "F8_E8M0", DIM // 32)):
            start, end = end, end + rows * width
            entry = {"dtype": dtype, "shape": [rows, width], "data_offsets": [start, end]}
            header[f"layers.{layer}.engram.embed.{leaf}"] = entry
        text = json.dumps(header).encode().ljust(400)
        with (folder / f"model-{layer}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
        files |= dict.fromkeys(header, f"model-{layer}.safetensors")
    _describe(folder, files, mxfp4=False)


def _describe(folder, files, mxfp4):
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    }
    config = {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "text_config": TEXT_CONFIG,
        "vision_config": {"num_hidden_layers": 1},
        "quantization_config": quantization | ({"engram_embed_quant": "mxfp4"} if mxfp4 else {}),
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
