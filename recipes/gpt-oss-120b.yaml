# yaml-language-server: $schema=recipe.schema.json
format: 1
description: OpenAI's gpt-oss-120b with its MXFP4 experts, on one Spark
model:
  repo: openai/gpt-oss-120b
  revision: b5c939de8f754692c1647ca79fbf85e8c1e70f8a  # as several owners report it; not checked against the Hub
  size_gb: 65
  exclude: ["original/*", "metal/*"]
  architecture: GptOssForCausalLM
  heads: 64
  max_context: 131072
settings:
  MAX_MODEL_LEN: 131072
  GPU_MEMORY_UTILIZATION: 0.7
  MAX_NUM_BATCHED_TOKENS: 8192
args:
  moe-backend: marlin
  attention-backend: TRITON_ATTN
  kv-cache-dtype: fp8
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: openai_gptoss
  tool-call-parser: openai
  enable-auto-tool-choice: true
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [enable-auto-tool-choice]
warmup: [sampling]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: >-
      These backends on one Spark, on NVIDIA's vLLM 0.19 image at a memory share of 0.87: 57 to 60 tok/s, by
      a method that we have not seen. Another owner saw the Marlin path hang or grow to 118 GB.
    source: conselara.dev/notes/dgx-spark-benchmarks; github.com/spark-arena/recipe-registry/issues/17
