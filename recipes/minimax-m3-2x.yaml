# yaml-language-server: $schema=recipe.schema.json
format: 1
description: MiniMax-M3 in int4 on two Sparks, without a drafter, for the longest context in fp8
model:
  repo: Sebesky/MiniMax-M3-W4A16-GPTQ  # only the start of the reported revision is known: 6696ce6
  size_gb: 211
  architecture: MiniMaxM3SparseForConditionalGeneration
  heads: 64
nodes: 2
mods: [minimax-m3-indexer, minimax-m3-reasoning]
settings:
  MAX_MODEL_LEN: auto  # the longest that the memory holds: docs/minimax-m3.md
  GPU_MEMORY_UTILIZATION: 0.93
  MAX_NUM_SEQS: 1
  MAX_NUM_BATCHED_TOKENS: 1024
  TENSOR_PARALLEL_SIZE: 2
  THINKING_MODE:
    default: enabled
    choices: [enabled, adaptive, disabled]
    description: For requests that do not choose; adaptive is reported to derail agents
args:
  language-model-only: true
  load-format: safetensors
  block-size: 128
  # For the dense layers. vLLM would choose FlashInfer, whose pages end at 64 tokens on a GB10, and then fail
  # to share them with the sparse layers, which need 128.
  attention-backend: TRITON_ATTN
  kv-cache-dtype: fp8_e4m3
  attention-config: {indexer_kv_dtype: fp8}
  compilation-config: {mode: 0, cudagraph_mode: FULL_DECODE_ONLY}
  enable-prompt-tokens-details: true
  reasoning-parser: minimax_m3_recovering
  tool-call-parser: minimax_m3
  enable-auto-tool-choice: true
  default-chat-template-kwargs: {thinking_mode: "{{ THINKING_MODE }}"}
essential: [reasoning-parser, tool-call-parser, enable-auto-tool-choice, block-size]
env:
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
  VLLM_MARLIN_USE_ATOMIC_ADD: 1
  VLLM_USE_BREAKABLE_CUDAGRAPH: 0
  VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: 0
warmup: [sampling]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
cautions:
  - MiniMax-M3's licence restricts commercial use. Read it in the model's repository.
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs. On a CPU it loads a tiny synthetic checkpoint
      for each rank in turn, and every weight equals its source.
