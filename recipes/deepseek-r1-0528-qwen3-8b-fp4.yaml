# yaml-language-server: $schema=recipe.schema.json
format: 1
description: DeepSeek-R1-0528-Qwen3-8B with NVFP4 weights, a small reasoning model
model:
  repo: NVFP4/DeepSeek-R1-0528-Qwen3-8B-FP4  # no revision is known, so the first download's is held
  architecture: Qwen3ForCausalLM
  heads: 32
  max_context: 131072
settings:
  MAX_MODEL_LEN: 16384
  GPU_MEMORY_UTILIZATION: 0.7
args:
  # The checkpoint's config.json names no quant_method, so vLLM would load it as unquantized and fail on a
  # shape. An override replaces the whole section, so the rest is repeated here.
  hf-overrides:
    quantization_config:
      quant_method: modelopt
      quant_algo: NVFP4
      ignore: [lm_head]
      kv_cache_scheme: {type: float, num_bits: 8, dynamic: false}
    # The checkpoint cancels YaRN's default scale of 1.1386 with `attn_factor`, a key that vLLM does not read.
    rope_parameters:
      rope_type: yarn
      rope_theta: 1000000
      factor: 4.0
      original_max_position_embeddings: 32768
      attention_factor: 1.0
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: deepseek_r1
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [hf-overrides]
warmup: [sampling, attention-128-fp8, xqa-128-fp8-page64-group4-query1, gemm-fp4]
capabilities: [chat, knowledge, reasoning]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs. The command resolves to modelopt_fp4 with an fp8 cache.
