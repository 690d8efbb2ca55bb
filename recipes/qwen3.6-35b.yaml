# yaml-language-server: $schema=recipe.schema.json
format: 1
description: Qwen3.6-35B-A3B in NVFP4 and FP8 on one Spark, with its own MTP drafter
model:
  repo: nvidia/Qwen3.6-35B-A3B-NVFP4
  revision: 1355db6a052410cfd62085d94b58866fd0f2c3c5  # from one owner's report; not checked against the Hub
  size_gb: 23.4
  architecture: Qwen3_5MoeForConditionalGeneration
  heads: 16
  max_context: 262144
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.4
  MAX_NUM_SEQS: 4
  MAX_NUM_BATCHED_TOKENS: 8192
  DRAFT_TOKENS:
    default: 3
    minimum: 0
    maximum: 3
    description: Tokens drafted in each step; 0 turns the drafter off
args:
  load-format: instanttensor
  kv-cache-dtype: fp8
  moe-backend: marlin
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: qwen3
  tool-call-parser: qwen3_xml
  enable-auto-tool-choice: true
  # The drafter's experts are not quantized, so Marlin cannot run them.
  speculative-config: >-
    {{ {'method': 'mtp', 'num_speculative_tokens': DRAFT_TOKENS, 'moe_backend': 'triton',
    'revision': model.revision} if DRAFT_TOKENS else none }}
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, enable-auto-tool-choice]
env:
  VLLM_MARLIN_USE_ATOMIC_ADD: 1
warmup:
  [sampling, gemm, gemm-fp8, attention-256-fp8,
   xqa-256-fp8-page64-group8-query1, xqa-256-fp8-page64-group8-query2, xqa-256-fp8-page64-group8-query4]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: >-
      Published with these sizes, backends and drafter on the image vllm-node, by default for two Sparks. No
      speed is given.
    source: eugr/spark-vllm-docker, recipes/qwen3.6-35b-a3b-nvfp4.yaml
