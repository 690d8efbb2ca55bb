"""`config.json` of DeepSeek-V4-Flash in each kind of checkpoint: whole, cut to four layers, and tiny."""

from typing import Any

Config = dict[str, Any]

SLICING = "hybrid_tr3_tail"
KEPT_EXPERTS = "dspark_n_routed_experts"
K3_SHARES = "selftest_k3_shares"
"""In no real file: how many of the target's matrices, and of the drafter's, are K3 and not K2."""
KINDS = {
    "0xSero/deepseek-v4-flash-0731-spark": "exl3-216",
    "wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2.1-D2.2-calibrated-v3": "exl3-k2.1",
    "wrldsuksgo2mars/DeepSeek-V4-Flash-Vision-Exp-EXL3-K2.2-D2-v1": "exl3-vision-k2.2",
}
"""By repository. Any other checkpoint is of the kind that has its mod's name."""

_FLASH: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "rms_norm_eps": 1e-6,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1048576,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
_DSPARK: Config = {
    "expert_dtype": "fp4",
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [40, 41, 42],
    "dspark_markov_rank": 256,
}
_FP8: Config = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
    "activation_scheme": "dynamic",
}
_EXL3: Config = {"quant_method": "exl3", "codebook": "mcg"}
_VISION: Config = {
    "vision_n_layers": 32,
    "vision_dim": 1024,
    "vision_n_heads": 16,
    "vision_inter_dim": 2816,
    "vision_patch_size": 14,
    "vision_rope_theta": 10000.0,
    "vision_downsample_ratio": 3,
    "vision_max_n_token": 384,
    "vision_min_pixels": 147456,
    "vision_max_wh_ratio": 8,
}
_FORMATS: dict[str, Config] = {
    "exl3": _DSPARK | {"quantization_config": _EXL3 | {"bits": 2.0}},
    "exl3-216": {
        **_DSPARK,
        "n_routed_experts": 216,
        KEPT_EXPERTS: 64,
        SLICING: {"format": "exl3-trellis", "tp": 4, "bits": 3.0},
        "quantization_config": {
            **_EXL3,
            "bits": 3.0,
            "version": "rank-sliced-deepseek-v4-v1",
            "base_quantization_config": _FP8,
        },
    },
    "exl3-k2.1": _DSPARK | {"quantization_config": _EXL3 | {K3_SHARES: [0.1, 0.2]}},
    "exl3-vision-k2.2": {
        **_DSPARK,
        **_VISION,
        "num_nextn_predict_layers": 3,
        "quantization_config": _EXL3 | {K3_SHARES: [0.2, 0]},
    },
    "hybrid-iq2": {
        "expert_dtype": "fp8",
        "quantization_config": {
            "quant_method": "deepseek_v4_hybrid_iq2",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
            "activation_scheme": "dynamic",
        },
    },
}
# One layer of each kind of attention and routing.
_FOUR_LAYERS: Config = {"num_hidden_layers": 4, "num_hash_layers": 2, "compress_ratios": [0, 0, 4, 128, 0]}
# Experts that two ranks can split, and an indexer that must choose past 128 tokens.
_TINY: Config = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 16,
    "index_topk": 32,
    "n_routed_experts": 8,
    "moe_intermediate_size": 512,
    "max_position_embeddings": 4096,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
}
_TINY_DRAFTER: Config = {"dspark_noise_token_id": 511, "dspark_markov_rank": 64}
_TINY_KINDS: dict[str, Config] = {
    "exl3-216": {"n_routed_experts": 12, KEPT_EXPERTS: 8},
    "exl3-vision-k2.2": {
        "vision_n_layers": 2,
        "vision_dim": 128,
        "vision_n_heads": 2,
        "vision_inter_dim": 64,
    },
}


def real_config(mod: str) -> Config:
    """`mod` may also be one of `KINDS`, here and below."""
    return _FLASH | _FORMATS[mod]


def shallow_config(mod: str) -> Config:
    """Four layers at the real dimensions."""
    config = real_config(mod) | _FOUR_LAYERS
    return config | {"dspark_target_layer_ids": [1, 2, 3]} if has_drafter(config) else config


def tiny_config(mod: str) -> Config:
    config = shallow_config(mod) | _TINY | _TINY_KINDS.get(mod, {})
    return config | _TINY_DRAFTER if has_drafter(config) else config


def drafter_config(target: Config) -> Config:
    """Of DeepSeek's own checkpoint with a drafter, at the sizes of a target that has none."""
    layers, noise = (
        target["num_hidden_layers"],
        min(_DSPARK["dspark_noise_token_id"], target["vocab_size"] - 1),
    )
    own = {"dspark_target_layer_ids": [*range(layers - 3, layers)], "dspark_noise_token_id": noise}
    return target | _DSPARK | own | {"quantization_config": _FP8}


def has_drafter(config: Config) -> bool:
    return "dspark_target_layer_ids" in config
