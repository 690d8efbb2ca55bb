# yaml-language-server: $schema=recipe.schema.json
format: 1
description: Qwen3.8-27B in NVFP4 and FP8 on one Spark, with the DFlash2 drafter
model:
  repo: nvidia/Qwen3.8-27B-NVFP4
  revision: 482ca0f3832238542f8f5295dde86b5f22711d80  # as several owners report it; not checked against the Hub
  size_gb: 21.9
  architecture: Qwen3_5ForConditionalGeneration
  heads: 24
  max_context: 262144
drafter:
  repo: z-lab/Qwen3.8-27B-DFlash2
  revision: 50307d4c4cde6860d4eee73e2547cd786fe8e8a4  # likewise
  size_gb: 3.85
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.7
  MAX_NUM_SEQS: 8
  MAX_NUM_BATCHED_TOKENS: 8192
  DRAFT_TOKENS:
    default: 7  # the drafter's block of 8, less the token that it starts from
    minimum: 0
    maximum: 7
    description: Tokens drafted in each step; 0 turns the drafter off
args:
  load-format: instanttensor
  kv-cache-dtype: fp8
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: qwen3
  tool-call-parser: qwen3_xml
  enable-auto-tool-choice: true
  speculative-config: >-
    {{ {'method': 'dflash', 'model': drafter.repo, 'revision': drafter.revision,
    'num_speculative_tokens': DRAFT_TOKENS} if DRAFT_TOKENS else none }}
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, enable-auto-tool-choice]
warmup:
  [sampling, topk, gemm, gemm-fp8, gemm-fp4, attention-256-fp8,
   xqa-256-fp8-page64-group6-query1, xqa-256-fp8-page64-group6-query8]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: >-
      Published with this drafter, cache, context and share for one Spark on the image vllm-node, with 8 drafted
      tokens and 16,384 tokens a step. No speed is given.
    source: eugr/spark-vllm-docker, README.md
