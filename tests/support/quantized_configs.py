"""Quantization sections for tests. They are rebuilt from descriptions, not copied from checkpoints."""

_FP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}

# The shape of NVFP4/DeepSeek-R1-0528-Qwen3-8B-FP4: a top-level `quant_algo` and no `quant_method`.
FP4_WITHOUT_METHOD = {
    "config_groups": {"group_0": {"input_activations": _FP4, "weights": _FP4, "targets": ["Linear"]}},
    "ignore": ["lm_head"],
    "quant_algo": "NVFP4",
    "kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False},
    "producer": {"name": "modelopt"},
}
