# yaml-language-server: $schema=recipe.schema.json
format: 1
description: deepseek-v4-flash-exl3-k2 split over two Sparks, for speed and a larger KV cache
model:
  repo: wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2-calibrated-v1
  revision: 68eaca43e99bfbfd697a5559c7796b983deb38f8
  size_gb: 84  # computed from the tensors' shapes
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
nodes: 2
mods: [exl3]
needs_ptx: false
settings:
  MAX_MODEL_LEN: 1000000
  GPU_MEMORY_UTILIZATION: 0.8
  MAX_NUM_SEQS: 6
  MAX_NUM_BATCHED_TOKENS: 4096
  TENSOR_PARALLEL_SIZE: 2
  DEFAULT_THINKING:
    default: high
    choices: ["off", low, high, max]
    description: The reasoning effort of requests that do not choose one
  DSPARK_TOKENS:
    default: 5
    minimum: 0
    maximum: 5
    description: Tokens drafted in each step; 0 turns the drafter off
  DENSE_BITS:
    default: 8
    choices: [8, 6, 4]
    description: Bits of the large attention weights. Below 8 it decodes faster, and is lossy (docs/speed.md)
  DENSE_SCOPE:
    default: decode
    choices: [decode, all]
    description: Which batches use the rounded weights; `all` is slow, and for measuring their cost
  LEAN_STEP:
    default: true
    description: The savings that leave the answers as they are
  ADAPTIVE_DRAFT:
    default: true
    description: Verify fewer drafted tokens while few are accepted
args:
  kv-cache-dtype: fp8
  block-size: 256
  sparse-indexer-topk-backend: per_row  # the default, a persistent kernel, is reported to hang on GB10
  enable-prefix-caching: true
  enable-prompt-tokens-details: true
  tokenizer-mode: deepseek_v4
  reasoning-parser: deepseek_v4
  tool-call-parser: deepseek_v4
  enable-auto-tool-choice: true
  # `thinking: true` here would outweigh a request's `enable_thinking: false`.
  default-chat-template-kwargs: >-
    {{ {'thinking': false} if DEFAULT_THINKING == 'off' else {'reasoning_effort': DEFAULT_THINKING} }}
  # The drafter is in the same repository, but does not inherit --revision.
  speculative-config: >-
    {{ {'method': 'dspark', 'num_speculative_tokens': DSPARK_TOKENS, 'draft_sample_method': 'probabilistic',
    'revision': model.revision} if DSPARK_TOKENS else none }}
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [tokenizer-mode, reasoning-parser, tool-call-parser, enable-auto-tool-choice, block-size]
env:
  SPARKSERVE_DENSE_BITS: "{{ DENSE_BITS }}"
  SPARKSERVE_DENSE_SCOPE: "{{ DENSE_SCOPE }}"
  SPARKSERVE_LEAN_STEP: "{{ LEAN_STEP }}"
  SPARKSERVE_ADAPTIVE_DRAFT: "{{ ADAPTIVE_DRAFT }}"
  VLLM_SPARSE_INDEXER_MAX_LOGITS_MB: 256
warmup: [sampling, sparse-mla]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: served-on-cpu
    detail: >-
      A tiny random checkpoint in this format is served by two ranks on a CPU without the drafter, with
      logprobs that match Transformers'. The real checkpoint has not been loaded.
  - kind: kernels-on-h100
    detail: >-
      The expert kernels match the reference on an H200, with random weights and without vLLM. At the size of
      one rank's share they were checked before their prefill path was rewritten. For sm_121 they are only compiled.
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: our loader reads files without data, and no kernel runs.
  - kind: reported
    detail: >-
      This checkpoint on two Sparks, on a fork of vLLM 0.25.2 with other kernels: 41.0 tok/s against 29.2 on
      one (llama-benchy, 2048 tokens in, 128 out).
    source: tpurtell/ds4-mia-exl3-k2-1spark, README.md
