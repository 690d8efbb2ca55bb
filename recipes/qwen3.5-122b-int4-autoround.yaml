# yaml-language-server: $schema=recipe.schema.json
format: 1
description: Qwen3.5-122B-A10B with int4 weights, on one Spark
model:
  repo: Intel/Qwen3.5-122B-A10B-int4-AutoRound
  revision: 3f4ba633bf17c19e41f874def42760bf50925a3e  # from one owner's report; not checked against the Hub
  size_gb: 72  # reported as 67 GB of shards and 4.8 GB for the MTP head
  architecture: Qwen3_5MoeForConditionalGeneration
  heads: 32
  max_context: 262144
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.8
  MAX_NUM_BATCHED_TOKENS: 8192
args:
  load-format: instanttensor
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: qwen3
  tool-call-parser: qwen3_xml
  enable-auto-tool-choice: true
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [enable-auto-tool-choice]
env:
  VLLM_MARLIN_USE_ATOMIC_ADD: 1
warmup: [sampling]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: >-
      This checkpoint on one Spark, on an older vLLM: 28.4 to 28.6 tok/s for one request, at a memory share
      of 0.85.
    source: NVIDIA forum, topic 361819; flags from eugr/spark-vllm-docker, qwen3.5-122b-int4-autoround.yaml
