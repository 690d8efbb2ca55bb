# yaml-language-server: $schema=recipe.schema.json
format: 1
description: DeepSeek-V4.1-Flash on four Sparks, with the DSpark drafter and the Engram tables on disk
model:
  repo: deepseek-ai/DeepSeek-V4.1-Flash
  revision: fb2764a5cf321eaa5070ca8f9e892818f477c16d
  size_gb: 511
  on_disk_gb: {engram-disk: 203}
  architecture: DeepseekV41ForCausalLM
  heads: 64
  max_context: 1048576
nodes: 4
mods: [engram-disk]
settings:
  MAX_MODEL_LEN: 300000
  GPU_MEMORY_UTILIZATION: 0.835  # the reported 0.80, plus the row cache, which vLLM counts as its own
  MAX_NUM_SEQS: 8
  MAX_NUM_BATCHED_TOKENS: 8192
  TENSOR_PARALLEL_SIZE: 4
  ENGRAM_CACHE_GIB:
    default: 4.0
    minimum: 0.01
    maximum: 16
    description: Memory on each node for Engram rows; it is taken from the KV cache
  DSPARK_TOKENS:
    default: 5
    minimum: 0
    maximum: 5
    description: Tokens drafted in each step; 0 turns the drafter off
args:
  load-format: safetensors
  engram-config: {cpu_offload: false}
  kv-cache-dtype: fp8
  sparse-indexer-topk-backend: per_row  # the default, a persistent kernel, is reported to crash on GB10
  enable-prompt-tokens-details: true
  limit-mm-per-prompt: {image: 4}
  mm-processor-cache-gb: 1
  reasoning-parser: deepseek_v41
  tool-call-parser: deepseek_v41
  enable-auto-tool-choice: true
  # Padded speculative batches are reported to hang, so every batch of the model and the drafter has a graph.
  compilation-config:
    cudagraph_mode: FULL_AND_PIECEWISE
    cudagraph_capture_sizes: >-
      {{ (range(DSPARK_TOKENS + 1, MAX_NUM_SEQS * (DSPARK_TOKENS + 1) + 1, DSPARK_TOKENS + 1) | list
      + range(DSPARK_TOKENS or 1, MAX_NUM_SEQS * DSPARK_TOKENS + 1, DSPARK_TOKENS or 1) | list) | unique | sort }}
  speculative-config: >-
    {{ {'method': 'dspark', 'num_speculative_tokens': DSPARK_TOKENS, 'draft_sample_method': 'probabilistic',
    'rejection_sample_method': 'block', 'enable_adaptive_verification': false, 'revision': model.revision}
    if DSPARK_TOKENS else none }}
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, tool-call-parser, enable-auto-tool-choice, load-format]
env:
  SPARKSERVE_ENGRAM_CACHE_GIB: "{{ ENGRAM_CACHE_GIB }}"
  VLLM_USE_BREAKABLE_CUDAGRAPH: 1
  VLLM_USE_FLASHINFER_SAMPLER: 0
  # Smaller buffers are reported to save about 5 GB of pinned memory on each of four nodes.
  NCCL_BUFFSIZE: 1048576
  NCCL_LL128_BUFFSIZE: 262144
  NCCL_PROTO: ^LL128
  NCCL_MAX_NCHANNELS: 8
warmup: [gemm-mxfp8, sparse-mla]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
cautions:
  - Every step reads from the checkpoint's files, so each node needs all 511 GB on its own NVMe drive.
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs. Engram lookups from disk equal vLLM's own, in
      Triton's interpreter, for every rank of 1, 2 and 4.
  - kind: reported
    detail: >-
      This checkpoint on four Sparks, on a patched vLLM with its own disk reader: 73.8 tok/s on code and 24.4
      on prose. One stream, short prompts, temperature 0, thinking off, timed after the first token.
    source: tonyd2wild/DeepSeek-V4.1-Flash-vLLM-DGX-Spark, README.md
