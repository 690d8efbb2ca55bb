# yaml-language-server: $schema=recipe.schema.json
# The image, its vLLM fork and the pruned checkpoint are the work of 0xSero
# (0xSero/deepseek-v4-flash-0731-spark-sparkinfer).
format: 1
description: DeepSeek-V4-Flash-0731 pruned to 216 EXL3 experts on one Spark, on 0xSero's image
model:
  repo: 0xSero/deepseek-v4-flash-0731-spark
  revision: 22f28d32b9b29b4352eaa380ff8c2c170b2847ab
  size_gb: 107
  download: false  # the image downloads into /models, merges the tensors and derives its drafter there
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
image:
  name: ghcr.io/0xsero/deepseek-v4-flash-0731-spark-sparkinfer@sha256:2e077489a83a0360952828051fe7f7a32c1801e5ce8436d85f7267583d614ff4
  python: /opt/runtime-venv/bin/python
  command: [/opt/recipe/scripts/entrypoint.sh]
  port: 8000
  folders: [/models, /cache]
# With the image's own xgrammar, every request that offers tools fails.
wheels:
  - name: xgrammar
    version: 0.2.4
    sha256: [b1d2bef13aec8122dfa6b96e3ece2cc0a42a732685f1d44f6248c305274e8eae]  # cp312, aarch64
  - name: transformers
    version: 5.13.1
    sha256: [53f0ea8aa397e29244c2377ba981bcaf0c87adcf44fbdd447ef6306522afcacd]
settings:
  # The image's vLLM exits unless the whole share is free, and its author's 0.9465 is more than a stock Spark
  # has. MiaAI-Lab/DeepSeek-v4-Flash-One-DGX-Spark reports room for about 142K tokens at 0.93, and 181K at 0.94.
  MAX_MODEL_LEN: 131072
  GPU_MEMORY_UTILIZATION: 0.93
  MAX_NUM_SEQS: 4
  MAX_NUM_BATCHED_TOKENS: 8224
  SERVED_MODEL_NAME: 0xSero/deepseek-v4-flash-0731-spark
  DSPARK_TOKENS:
    default: 5
    minimum: 1
    description: Tokens drafted in each step
env:
  MODEL_REPO: "{{ model.repo }}"
  MODEL_REVISION: "{{ model.revision }}"
  SERVED_MODEL_NAME: "{{ SERVED_MODEL_NAME }}"
  MAX_MODEL_LEN: "{{ MAX_MODEL_LEN }}"
  GPU_MEMORY_UTILIZATION: "{{ GPU_MEMORY_UTILIZATION }}"
  MAX_NUM_SEQS: "{{ MAX_NUM_SEQS }}"
  MAX_NUM_BATCHED_TOKENS: "{{ MAX_NUM_BATCHED_TOKENS }}"
  MODE: dspark
  DSPARK_TOKENS: "{{ DSPARK_TOKENS }}"
  DSPARK_DRAFT_EXPERTS: 64
  DSPARK_STRUCTURED_EXPERTS_PER_CATEGORY: 32
  DSPARK_CAPACITY: 0
  DSPARK_DYNAMIC_DRAFT_DEPTH: 0
  VLLM_USE_B12X_WO_PROJECTION: 1
  VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: 0
capabilities: [chat, knowledge, tools, json-schema, recall]
cautions:
  - >-
    The first boot downloads 107 GB and writes a merged copy beside it. On a slow line that outlasts
    BOOT_TIMEOUT, so raise it.
evidence:
  - kind: reported
    detail: >-
      This image and checkpoint on one Spark, under their author's Compose file: a median of 38.1 tok/s over
      five 512-token code answers, without the first token. The image has not been pulled or run behind our
      entrypoint.
    source: 0xSero/deepseek-v4-flash-0731-spark-sparkinfer, VALIDATION.md
