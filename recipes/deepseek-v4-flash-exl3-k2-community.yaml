# yaml-language-server: $schema=recipe.schema.json
# The image, its vLLM fork and its kernels are the work of tpurtell (tpurtell/ds4-mia-exl3-k2-1spark), and
# the checkpoint is wrldsuksgo2mars's.
format: 1
description: DeepSeek-V4-Flash-0731 with 2-bit EXL3 experts on one Spark, on tpurtell's image
model:
  repo: wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2-calibrated-v1
  revision: 68eaca43e99bfbfd697a5559c7796b983deb38f8
  size_gb: 84  # computed from the tensors' shapes
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
image:
  name: ghcr.io/tpurtell/ds4-mia-exl3-k2-1spark@sha256:40c9fa96b23184c260ebf1213c747afe54b5ad0a8b8686292aca209397507548
  command: [/opt/recipe/scripts/k2-entrypoint.sh]
  takes_args: true
settings:
  MAX_MODEL_LEN: 1000000
  GPU_MEMORY_UTILIZATION: 0.85
  MAX_NUM_SEQS: 6
  MAX_NUM_BATCHED_TOKENS: 8192
  DEFAULT_THINKING:
    default: max
    choices: ["off", low, high, max]
    description: The reasoning effort of requests that do not choose one
  DSPARK_TOKENS:
    default: 5
    minimum: 5
    description: Tokens drafted in each step; the image's script takes no fewer than 5
env:
  MODEL_KIND: k2
  MODEL_REPO: "{{ model.repo }}"
  MODEL_REVISION: "{{ model.revision }}"
  SERVED_MODEL_NAME: "{{ model.repo }}"
  VLLM_HOST: "{{ BIND_ADDRESS }}"
  VLLM_PORT: "{{ PORT }}"
  MAX_MODEL_LEN: "{{ MAX_MODEL_LEN }}"
  GPU_MEMORY_UTILIZATION: "{{ GPU_MEMORY_UTILIZATION }}"
  MAX_NUM_SEQS: "{{ MAX_NUM_SEQS }}"
  MAX_NUM_BATCHED_TOKENS: "{{ MAX_NUM_BATCHED_TOKENS }}"
  DEFAULT_THINKING: "{{ DEFAULT_THINKING }}"
  DSPARK_TOKENS: "{{ DSPARK_TOKENS }}"
# What the image's script passes to vLLM, so that EXTRA_VLLM_ARGS cannot override it unnoticed.
args:
  served-model-name: "{{ model.repo }}"
  trust-remote-code: true
  tensor-parallel-size: 1
  kv-cache-dtype: nvfp4_ds_mla
  block-size: 256
  max-cudagraph-capture-size: "{{ MAX_NUM_SEQS * (DSPARK_TOKENS + 1) }}"
  load-format: instanttensor
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  async-scheduling: true
  enable-chunked-prefill: true
  distributed-executor-backend: mp
  moe-backend: flashinfer_b12x
  tokenizer-mode: deepseek_v4
  tool-call-parser: deepseek_v4
  reasoning-parser: deepseek_v4
  enable-auto-tool-choice: true
  reasoning-config: {reasoning_parser: deepseek_v4, reasoning_start_str: <think>, reasoning_end_str: </think>}
  default-chat-template-kwargs: >-
    {{ {'thinking': false} if DEFAULT_THINKING == 'off'
    else {'thinking': true, 'reasoning_effort': DEFAULT_THINKING} }}
  speculative-config:
    method: dspark
    num_speculative_tokens: "{{ DSPARK_TOKENS }}"
    draft_sample_method: probabilistic
  generation-config: vllm
  enable-flashinfer-autotune: true
essential: [enable-auto-tool-choice, block-size, moe-backend]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: reported
    detail: >-
      This image and checkpoint on one Spark, under their author's launcher: 53.4 tok/s on code and 23.9 on a
      story (median of five, greedy, no thinking). The image has not been pulled or run behind our entrypoint.
    source: tpurtell/ds4-mia-exl3-k2-1spark, 20260824-mia-kX-compare.md
