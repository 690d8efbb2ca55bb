# yaml-language-server: $schema=recipe.schema.json
format: 1
description: GLM-5.3-Flash in NVFP4 on two Sparks, without a drafter
model:
  repo: nvidia/GLM-5.3-Flash-NVFP4
  revision: 1d00738646cbb0c6d0a9eb403dac5f366f1473a7  # as several owners report it; not checked against the Hub
  size_gb: 204
  architecture: Glm5NextForConditionalGeneration
  heads: 64
  max_context: 1048576
nodes: 2
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.85
  MAX_NUM_SEQS: 4
  MAX_NUM_BATCHED_TOKENS: 4096
  TENSOR_PARALLEL_SIZE: 2
args:
  # No drafter: its layer is in BF16 without saying so, and is reported not to load on two ranks.
  load-format: safetensors
  language-model-only: true
  kv-cache-dtype: fp8
  # FlashInfer's NVFP4 kernels are reported to run a Spark out of memory beside these weights.
  moe-backend: marlin
  linear-backend: marlin
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: glm45
  tool-call-parser: glm47
  enable-auto-tool-choice: true
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, tool-call-parser, enable-auto-tool-choice]
warmup: [sampling, sparse-mla]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs.
  - kind: reported
    detail: >-
      This checkpoint on two Sparks with Marlin, on a patched vLLM with a DFlash2 drafter and dense layers in
      int8: 33.3 tok/s on prose (one stream, 8 prompts, 512 tokens, greedy, thinking off). We know of no run
      on Sparks with stock vLLM.
    source: sfxnz/GLM-5.3-Flash-NVFP4-vLLM-2x-DGX-Spark, README.md
