# yaml-language-server: $schema=recipe.schema.json
format: 1
description: The original DeepSeek-V4-Flash on one Spark, with IQ2_XXS and Q2_K experts and no drafter
model:
  repo: bleysg/DeepSeek-V4-Flash-IQ2XXS-Q2K-FP8-120GB-target
  revision: 4ce0d4ac6bd35b63b68dfc813d0ae07497c4bf49
  size_gb: 88.4
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
  byte_budget: [{drafted: 0, gb: 11.0}]  # docs/measuring.md adds it up
mods: [hybrid-iq2]
needs_ptx: false
settings:
  MAX_MODEL_LEN: 16384
  GPU_MEMORY_UTILIZATION: 0.86
  MAX_NUM_SEQS: 4
  MAX_NUM_BATCHED_TOKENS: 4096
  DEFAULT_THINKING:
    # vLLM's `high` sends the prompt that was this older model's maximum effort, which needs a long context.
    default: low
    choices: ["off", low, high]
    description: The reasoning effort of requests that do not choose one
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
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [tokenizer-mode, reasoning-parser, tool-call-parser, enable-auto-tool-choice, block-size]
env:
  VLLM_SPARSE_INDEXER_MAX_LOGITS_MB: 256
warmup: [sampling, sparse-mla]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: served-on-cpu
    detail: >-
      A tiny random checkpoint in this format is served on a CPU, with logprobs that match Transformers'.
      The real checkpoint has not been loaded.
  - kind: kernels-on-h100
    detail: >-
      The expert kernels match the reference on an H100, at the real size, with random weights and without
      vLLM. For sm_121 they are only compiled.
  - kind: engine-on-gpu
    detail: >-
      On an H200, vLLM 0.36.0 serves this command, less its two scheduler flags, with
      our kernels and CUDA graphs.
      Four random layers of the real size match Transformers'. The whole model, with random weights, starts
      and decodes in a Spark's share of memory. Attention there is FlashMLA; a Spark uses FlashInfer.
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: our loader
      reads files without data, and no kernel runs.
