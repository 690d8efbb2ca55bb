# yaml-language-server: $schema=recipe.schema.json
format: 1
description: The demo model split over two machines' CPUs, to try a cluster without a long download
model:
  repo: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  size_gb: 0.27
  exclude: ["onnx/*", "runs/*", "*.bin"]
  architecture: LlamaForCausalLM
  heads: 9
  max_context: 8192
device: cpu
nodes: 2
mods: [cpu-engine]
settings:
  MAX_MODEL_LEN: 4096
  MAX_NUM_SEQS: 16
  MAX_NUM_BATCHED_TOKENS: 2048
args:
  pipeline-parallel-size: 2  # its nine attention heads do not divide by two
  dtype: float32
  enforce-eager: true
  kv-cache-memory-bytes: 256M
  enable-prompt-tokens-details: true
  enable-auto-tool-choice: true
  tool-call-parser: hermes
essential: [dtype, enforce-eager]
env:
  OMP_WAIT_POLICY: PASSIVE  # spinning threads are several times slower when other work shares the cores
capabilities: [chat]
evidence:
  - kind: served-on-cpu
    detail: The tests serve it from two containers with their own addresses, on one x86-64 machine.
