# yaml-language-server: $schema=recipe.schema.json
# The image and its settings are the work of knapcio (knapcio/DeepSeek-V4.1-Flash-4x-DGX-Spark-TP4), on MiaAI-Lab's.
format: 1
description: DeepSeek-V4.1-Flash on four Sparks, on knapcio's build of SGLang, with the Engram tables on disk
model:
  repo: deepseek-ai/DeepSeek-V4.1-Flash
  revision: fb2764a5cf321eaa5070ca8f9e892818f477c16d
  size_gb: 511
  on_disk_gb: {image: 203}
  architecture: DeepseekV41ForCausalLM
  heads: 64
  max_context: 1048576
engine: sglang
nodes: 4
max_nodes: 4
cluster_only: true
image:
  name: dsv41-4x-spark:canary-roce
  build: >-
    Clone knapcio/DeepSeek-V4.1-Flash-4x-DGX-Spark-TP4 from GitHub on this Spark, check out
    fb8d1064879206c0884721289b01c246c093f7ff, and run `scripts/fetch-sglang-canary.sh` and
    `docker build -f Dockerfile.canary-roce -t dsv41-4x-spark:canary-roce .` there.
  folders: [/var/cache/dsv41]
  weights_env: [DSV41_SOURCE]
settings:
  MAX_MODEL_LEN: 1048576
  GPU_MEMORY_UTILIZATION: 0.8  # the rest is for the prefill's buffers and the row cache
  MAX_NUM_SEQS: 16
  MAX_NUM_BATCHED_TOKENS: 4096
  TENSOR_PARALLEL_SIZE: {default: 4, choices: [4]}
  ENGRAM_CACHE_GIB:
    default: 4.0
    minimum: 0
    maximum: 16
    description: Memory on each node for Engram rows
  ROCE_ALL_REDUCE:
    default: false
    description: The image's own all-reduce in place of NCCL's. It is faster, and needs a switch
  ROCE_DEVICES:
    default: rocep1s0f0,roceP2p1s0f0
    description: The RDMA devices for ROCE_ALL_REDUCE
args:
  trust-remote-code: true
  load-format: safetensors
  model-loader-extra-config: '{"num_threads":1}'  # bounds the shards that the fast loader holds
  ep-size: 1
  attention-backend: dsv4
  moe-runner-backend: flashinfer_mxfp4
  fp8-gemm-backend: flashinfer_cutlass
  cuda-graph-max-bs-decode: "{{ MAX_NUM_SEQS }}"
  max-total-tokens: 8000000  # otherwise the KV pool takes whatever is free during the load
  random-seed: 0
  enable-decoder-swa-bounded-replay: true
  enable-deepseek-v4-fp4-indexer: true
  tool-call-parser: deepseekv41
  reasoning-parser: deepseek-v41
  speculative-algorithm: DSPARK
  speculative-dspark-block-size: 5
  watchdog-timeout: 1800  # the first step compiles
  min-free-slots-delay: 1
  enable-cache-report: true
  sleep-on-idle: true
essential: [load-format, ep-size, fp8-gemm-backend]
env:
  # Engram
  NNODES: 4
  OFFLOAD_MODE: nvme
  SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE: 0
  DSV41_CACHE_GIB: "{{ ENGRAM_CACHE_GIB }}"
  DSV41_CACHE_WAYS: 16
  DSV41_IO_THREADS: 96
  DSV41_RESIDENT_SCALES: 0
  DSV41_ENGRAM_PREFETCH: 1
  # Loading
  DSV41_TP_PAD: 0
  DSV41_FAST_LOAD: 1
  DSV41_FAST_LOAD_EP_SIZE: 1
  DSV41_FAST_LOAD_TP_SLICE: auto
  DSV41_FAST_LOAD_N_EXPERTS: 384
  DSV41_FAST_LOAD_INFLIGHT_GB: 6
  DSV41_AUTOTUNE_KEEP: 1
  SGLANG_RUST_BUILD_MODE: never  # its search for Cargo can hang the start
  B12X_ROCE_CACHE_DIR: /var/cache/dsv41/roce
  B12X_NEXT_COMPILE_CACHE_DIR: /var/cache/dsv41/moe
  # Kernels
  DSV41_MXFP8_BACKEND: b12x
  DSV41_MOE_B12X_NEXT: 1
  DSV41_MOE_B12X_NEXT_DETERMINISTIC: 1
  SGLANG_FLASHINFER_MOE_FUSED_FINALIZE: 0
  DSV41_SHARED_PAD_K: 1
  DSV41_WO_A_W8: 1
  DSV41_WO_A_W8_MID: 1
  DSV41_WO_A_W8_DROP: 1
  DSV41_REPLICATED_SPLIT: wqkv_a,engram.wkv
  DSV41_EAGER_GLUE: all
  # Prefill
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:False  # True is reported to give NaN logits
  DSV41_PREFILL_EMPTY_CACHE_TOKENS: 8192
  DSV41_INDEXER_CHUNKED: 1
  DSV41_HC_FUSED: 1
  DSV41_PREFILL_SP: 1
  DSV41_PREFILL_SP_FP8: 1
  SPARK_PREFILL_TP_SPLIT: 1
  SPARK_PREFILL_TP_MIN_CONTEXT: 32768
  SPARK_PREFILL_TP_MIN_ROWS: 1024
  # The drafter
  SGLANG_DSPARK_FOLDED_SAMPLING: 2
  DSV41_DRAFT_TAU: 0.7
  DSV41_DRAFT_HEAD_FP8: 1
  DSV41_DRAFT_MAIN_PROJ_SPLIT: 1
  DSV41_BLOCK_VERIFY: 1
  DSV41_FOLDED_FENCE: 1
  DSV41_VERIFY_CAP: conf:0.1
  DSV41_ROUTER_LIVE: 1
  DSV41_SPEC_SYNC_FREE: all
  # Answers
  SGLANG_DSV41_REASONING_EFFORT: 75
  DSV41_MAX_NEW_TOKENS: 32768
  DSV41_LOOP_ABORT: 1
  # Between the nodes
  NCCL_BUFFSIZE: 1048576
  NCCL_LL128_BUFFSIZE: 262144
  NCCL_PROTO: ^LL128
  NCCL_MAX_NCHANNELS: 8
  SGLANG_ROCE_ALLREDUCE: "{{ ROCE_ALL_REDUCE }}"
  SGLANG_ROCE_MAX_SIZE: 2097152
  B12X_ROCE_HCA: "{{ ROCE_DEVICES }}"
  DSV41_ROCE_GATHER: "{{ 2097152 if ROCE_ALL_REDUCE else none }}"
  DSV41_SPLIT_COMPACT_GATHER: "{{ 1 if ROCE_ALL_REDUCE else none }}"
  DSV41_L2_PREFETCH: "{{ 1 if ROCE_ALL_REDUCE else none }}"
  DSV41_L2_PREFETCH_WOA: "{{ 1 if ROCE_ALL_REDUCE else none }}"
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
cautions:
  - Every step reads from the checkpoint's files, so each node needs all 511 GB on its own NVMe drive.
evidence:
  - kind: flags-accepted
    detail: >-
      The parser of SGLang 0.5.23 accepts every rank's command. The image has a branch of SGLang, and has not been
      built or run behind our entrypoint.
  - kind: reported
    detail: >-
      This build on four Sparks and a switch, under its author's launcher, with its own all-reduce and repacked
      Engram rows: 58.4 tok/s on prose, over varied prompts. One stream, 256 new tokens, greedy, thinking off.
    source: knapcio/DeepSeek-V4.1-Flash-4x-DGX-Spark-TP4, README.md of 2026-09-25
