"""A `config.json` for each kind of attention: published depths and heads, in narrow layers."""

from tests.support.deepseek_configs import native_config

_NARROW = {"hidden_size": 512, "intermediate_size": 256, "vocab_size": 512, "dtype": "bfloat16"}


def _config(architecture, model_type, layers, heads, kv_heads, **more):
    return _NARROW | {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131072,
        **more,
    }


CONFIGS = {
    "grouped": _config("Qwen3ForCausalLM", "qwen3", 36, 32, 8, head_dim=128),
    "latent": _config(
        *("DeepseekV2ForCausalLM", "deepseek_v2", 27, 16, 16),
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        q_lora_rank=None,
        first_k_dense_replace=27,
    ),
    # 22 sliding and 4 full layers, which vLLM pads to groups of 4. The head size is Transformers' default.
    "sliding": _config("Gemma3ForCausalLM", "gemma3_text", 26, 4, 1, sliding_window=512),
    "all-sliding": _config("MistralForCausalLM", "mistral", 32, 32, 8, head_dim=128, sliding_window=4096),
    "linear": _config(
        *("Qwen3NextForCausalLM", "qwen3_next", 48, 16, 2),
        head_dim=256,
        full_attention_interval=4,
        linear_conv_kernel_dim=4,
        linear_num_key_heads=16,
        linear_key_head_dim=128,
        linear_num_value_heads=32,
        linear_value_head_dim=128,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
    ),
    "compressed": native_config() | {"n_routed_experts": 8, "vocab_size": 512},
}
