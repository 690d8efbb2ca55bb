"""`config.json` of DeepSeek-V4-Flash in the two 2-bit formats: whole, cut to four layers, and tiny."""

from typing import Any

Config = dict[str, Any]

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
_FORMATS: dict[str, Config] = {
    "exl3": {
        "expert_dtype": "fp4",
        "quantization_config": {"quant_method": "exl3", "bits": 2.0, "codebook": "mcg"},
        "dspark_block_size": 5,
        "dspark_noise_token_id": 128799,
        "dspark_target_layer_ids": [40, 41, 42],
        "dspark_markov_rank": 256,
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


def real_config(mod: str) -> Config:
    return _FLASH | _FORMATS[mod]


def shallow_config(mod: str) -> Config:
    """Four layers at the real dimensions."""
    config = real_config(mod) | _FOUR_LAYERS
    return config | {"dspark_target_layer_ids": [1, 2, 3]} if has_drafter(config) else config


def tiny_config(mod: str) -> Config:
    config = shallow_config(mod) | _TINY
    return config | _TINY_DRAFTER if has_drafter(config) else config


def has_drafter(config: Config) -> bool:
    return "dspark_target_layer_ids" in config
