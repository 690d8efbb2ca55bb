# yaml-language-server: $schema=recipe.schema.json
format: 1
description: Qwen3.5-122B-A10B in FP8, on two Sparks
model:
  repo: Qwen/Qwen3.5-122B-A10B-FP8
  revision: a099dee70ccfcd8d5dda56aaa0b60cb8ecadabc9  # as several owners report it; not checked against the Hub
  size_gb: 122  # reports give 119 to 122
  architecture: Qwen3_5MoeForConditionalGeneration
  heads: 32
  max_context: 262144
nodes: 2
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.8
  MAX_NUM_BATCHED_TOKENS: 8192
  TENSOR_PARALLEL_SIZE: 2
args:
  load-format: instanttensor
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: qwen3
  tool-call-parser: qwen3_coder
  enable-auto-tool-choice: true
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, tool-call-parser, enable-auto-tool-choice]
warmup: [sampling]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs.
  - kind: reported
    detail: >-
      Published with these sizes and parsers for two Sparks on the image vllm-node, with Ray and a replacement
      chat template. No speed is given.
    source: eugr/spark-vllm-docker, recipes/qwen3.5-122b-fp8.yaml
