# yaml-language-server: $schema=recipe.schema.json
format: 1
description: The original DeepSeek-V4-Flash on one Spark, with IQ2_XXS and Q2_K experts and its DSpark drafter
model:
  repo: bleysg/DeepSeek-V4-Flash-IQ2XXS-Q2K-FP8-120GB-target
  revision: 4ce0d4ac6bd35b63b68dfc813d0ae07497c4bf49
  size_gb: 88.4
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
  byte_budget: [{drafted: 0, gb: 9.6}, {drafted: 1, gb: 11.9}, {drafted: 5, gb: 15.8}]  # docs/measuring.md
drafter:
  repo: deepseek-ai/DeepSeek-V4-Flash-DSpark  # the one trained for this model; V4-Flash-0731 has another
  revision: 62af8fffb2f7030cac4de2f0169f5b8d1101b646  # as several owners report it; not checked against the Hub
  tensors: mtp.
  size_gb: 10.9  # computed from the tensors' shapes
  optional: true
mods: [hybrid-iq2]
needs_ptx: false
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.88
  MAX_NUM_SEQS: 4
  MAX_NUM_BATCHED_TOKENS: 4096
  DEFAULT_THINKING:
    # vLLM's `high` sends the prompt that was this older model's maximum effort, which needs a long context.
    default: low
    choices: ["off", low, high]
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
  speculative-config: >-
    {{ {'method': 'dspark', 'model': drafter.repo, 'revision': drafter.revision,
    'num_speculative_tokens': DSPARK_TOKENS, 'draft_sample_method': 'probabilistic'} if DSPARK_TOKENS else none }}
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
      A tiny random checkpoint in this format is served on a CPU without the drafter, with logprobs that
      match Transformers'. The real checkpoint has not been loaded.
  - kind: kernels-on-h100
    detail: >-
      The expert kernels match the reference on an H200, at the real size, with random weights and without
      vLLM. For sm_121 they are only compiled.
  - kind: engine-on-gpu
    detail: >-
      On an H200, vLLM 0.36.0 serves four random layers of the real width and 16 experts with this command, at a
      shorter context, with our kernels, CUDA graphs and the drafter. They match Transformers'. The whole model,
      with random weights, has run only without the drafter. Attention there is FlashMLA; a Spark uses FlashInfer.
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: our loader
      reads files without data, and no kernel runs.
