"""`config.json` for the catalogue's models with a format for each layer, and for their drafters.

Each has a few layers at the published width, and is rebuilt from descriptions.
"""

import json

from tests.support.tiny_deepseek import save_tokenizer

_FP8, _MXFP8 = {"quant_algo": "FP8"}, {"quant_algo": "MXFP8"}
_FP4 = {"quant_algo": "NVFP4", "group_size": 16}
_FP4_WEIGHTS = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
_MLP = ("gate_proj", "up_proj", "down_proj")
_ATTENTION = (
    *(f"0.linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")),
    *(f"1.self_attn.{name}_proj" for name in "qkvo"),
)


def _in_both_layers(*names):
    return [f"{layer}.mlp.{name}" for layer in range(2) for name in names]


def _mixed(*groups, **more):
    layers = {f"model.language_model.layers.{name}": kind for kind, names in groups for name in names}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers | more}


_SHARED = [f"shared_expert.{name}" for name in _MLP]
_DRAFTS = {"mtp_num_hidden_layers": 1}
# What differs from Qwen3.5-122B: the quantization, the architecture, the model type and the text model.
QWEN_27B = (
    _mixed((_FP8, _ATTENTION), (_FP4, _in_both_layers(*_MLP)), lm_head=_FP4),
    "Qwen3_5ForConditionalGeneration",
    "qwen3_5",
    {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
)
QWEN_35B = (
    _mixed((_FP8, _ATTENTION), (_FP4_WEIGHTS, _in_both_layers("experts", *_SHARED)), lm_head=_FP4_WEIGHTS),
    "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe",
    _DRAFTS
    | {"hidden_size": 2048, "num_attention_heads": 16, "linear_num_value_heads": 32}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
)
QWEN_FLASH_NEXT = (
    _mixed(
        (_MXFP8, [*_ATTENTION, *_in_both_layers(*_SHARED)]),
        (_FP4, [*_in_both_layers("experts"), "0.ple.ple_embedding.ngram_embedding"]),
        **{"mtp.layers.0.mlp.experts": _FP4_WEIGHTS},
    ),
    "Qwen4ExpForConditionalGeneration",
    "qwen4_exp",
    _DRAFTS
    | {"hidden_size": 2560, "num_attention_heads": 24, "linear_num_value_heads": 48}
    | {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640, "output_gate_type": "sigmoid"}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4, "eos_token_id": 1}
    | {"ple_layer_ids": [1], "ngram_vocab_size_base": 1000, "split_ngram_parts": 4}  # a short table
    | {"mtp": {"hybrid": True, "layer_types": ["full_attention"], "num_hidden_layers": 1}},
)

DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "vocab_size": 248320,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "layer_types": ["sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 2048,
    "is_causal": False,
    "max_position_embeddings": 262144,
    "num_target_layers": 2,
    "dflash_config": {"block_size": 8, "mask_token_id": 248070, "target_layer_ids": [0, 1]}
    | {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
}

GLM = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "modelopt",
        **_FP4,
        "ignore": ["lm_head", "*.self_attn*", "*.mlp.gate", "*.mlp.shared_experts*", "*visual*"],
    },
    "text_config": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["deepseek_sparse_attention"],
        "mlp_layer_types": ["dense"] * 3 + ["sparse"],
        "indexer_types": ["full"] * 4,
        "linear_attn_config": {"kda_layers": [0, 1, 2], "full_attn_layers": [3], "gate_lower_bound": -5.0}
        | {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4},
        "first_k_dense_replace": 3,
        "index_topk": 2048,
        "index_kpool": 4,
        "mhc": True,
        "hc_mult": 4,
        "mla_use_nope": True,
        "indexer_rope_interleave": True,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_router_dtype": "float32",
    },
    "vision_config": {"depth": 1},
}


def inkling(folder):
    """Layers 1 and 2 run twice, and the last one's experts are in MXFP8."""
    heads = {"hidden_size": 2304, "num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128}
    loop = {"core_start": 1, "core_end": 3, "num_passes": 2, "gate_rank": 64, "is_varloop": False}
    config = {
        "architectures": ["Inkling2LoopForConditionalGeneration"],
        "model_type": "inkling2_loop",
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "text_config": heads
        | {"num_hidden_layers": 4, "local_layer_ids": [0, 1, 3], "n_layers_per_attn_res_block": 1}
        | {
            "n_routed_experts": 128,
            "intermediate_size": 1152,
            "mlp_gate_softcap": 4.0,
            "mlp_up_softcap": 25.0,
        }
        | {"unpadded_vocab_size": 200058, "log_scaling_n_floor": 8192, "loop_config": loop},
        "mtp_config": heads
        | {"num_hidden_layers": 2, "local_layer_ids": [0], "sliding_window_size": 1024, "block_size": 8}
        | {"intermediate_size": 9216, "max_position_embeddings": 1 << 20, "rope_theta": 1e6}
        | {"markov_rank": 256, "markov_head_type": "rnn_hidden", "rms_norm_eps": 1e-6}
        | {"target_layer_ids": [1, 3, 5, 6]},
        "vision_config": {"hidden_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 16}
        | {"text_hidden_size": 2304, "temporal_patch_size": 2, "native_patch_size": 20, "mlp_ratio": 4.0}
        | {"adapter_merge_size": 2, "projection_hidden_dim": 4096, "projector_bias": False}
        | {"posemb_grid_size": 32, "layer_norm_eps": 1e-5},
    }
    groups = [{"compute_dtype": "mxfp8", "tensors": ["model.llm.layers.3.mlp.experts.w13_weight"]}]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps({"model": {"parameter_groups": groups}}))
    save_tokenizer(folder, 512)
