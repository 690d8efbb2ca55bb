# yaml-language-server: $schema=recipe.schema.json
format: 1
description: Qwen3.8-Flash-Next in NVFP4 on one Spark, with its own MTP drafter and its n-gram table on disk
model:
  repo: local-inference-lab/Qwen3.8-Flash-Next-NVFP4
  revision: 7c4f1bc1a2d6847e0cbc01ac6b823f00251de8dd  # as several owners report it; not checked against the Hub
  size_gb: 106
  on_disk_gb: {disk_offload: 28.8}  # 128 shards of 2,500,012 rows of 90 bytes
  architecture: Qwen4ExpForConditionalGeneration
  heads: 24
  max_context: 262144
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.8
  MAX_NUM_SEQS: 8
  MAX_NUM_BATCHED_TOKENS: 4096
  DRAFT_TOKENS:
    default: 4
    minimum: 0
    maximum: 4
    description: Tokens drafted in each step; 0 turns the drafter off
args:
  load-format: safetensors  # vLLM finds the table's rows through this loader's mapped files
  engram-config: {disk_offload: true}
  kv-cache-dtype: fp8
  moe-backend: marlin  # compiled already; FlashInfer's kernels would be built beside the loaded weights
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  reasoning-parser: qwen3
  tool-call-parser: qwen3_xml
  enable-auto-tool-choice: true
  speculative-config: >-
    {{ {'method': 'mtp', 'num_speculative_tokens': DRAFT_TOKENS, 'revision': model.revision}
    if DRAFT_TOKENS else none }}
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, enable-auto-tool-choice, load-format]
warmup: [sampling, gemm-mxfp8]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
cautions:
  - Every step reads from the checkpoint's files, so they must be on the Spark's own NVMe drive.
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: >-
      Published with these sizes, parsers and drafter for one Spark, on a fork of vLLM with its own kernels and
      disk reader. We know of no run of this checkpoint on stock vLLM.
    source: eugr/spark-vllm-docker, README.md
