# yaml-language-server: $schema=recipe.schema.json
format: 1
description: The starter, a small download that shows whether a Spark and the image work together
model:
  repo: Qwen/Qwen3-4B-Instruct-2507
  revision: cdbee75f17c01a7cc42f958dc650907174af0554
  size_gb: 8  # estimated from 4 billion bfloat16 parameters
  architecture: Qwen3ForCausalLM
  heads: 32
  max_context: 262144
  byte_budget: [{drafted: 0, gb: 8}]  # a step reads all the weights
settings:
  MAX_MODEL_LEN: 32768
  GPU_MEMORY_UTILIZATION: 0.3
  MAX_NUM_SEQS: 16
  MAX_NUM_BATCHED_TOKENS: 8192
args:
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  enable-auto-tool-choice: true
  tool-call-parser: hermes
essential: [enable-auto-tool-choice]
warmup: [sampling]
capabilities: [chat, knowledge, tools, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
