# yaml-language-server: $schema=recipe.schema.json
format: 1
description: DeepSeek-V4-Flash-0731 as released, on two Sparks, with the DSpark drafter
model:
  repo: deepseek-ai/DeepSeek-V4-Flash-0731
  revision: 9e165c30e2704aec5d9d593cce3eebd58bbef1cb
  size_gb: 167
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
nodes: 2
needs_ptx: false
settings:
  MAX_MODEL_LEN: 1048576
  GPU_MEMORY_UTILIZATION: 0.835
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
  VLLM_SPARSE_INDEXER_MAX_LOGITS_MB: 256
warmup: [sampling, sparse-mla]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs.
  - kind: reported
    detail: >-
      This checkpoint on two Sparks, on a fork of vLLM: 42.5 tok/s, and 67.3 in all over four streams
      (llama-benchy).
    source: tpurtell/ds4-mia-exl3-k2-1spark, README.md
