# yaml-language-server: $schema=recipe.schema.json
format: 1
description: A tiny chat model on the real vLLM wheel, on any CPU
model:
  repo: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  size_gb: 0.27
  exclude: ["onnx/*", "runs/*", "*.bin"]
  architecture: LlamaForCausalLM
  heads: 9
  max_context: 8192
device: cpu
mods: [cpu-engine]
settings:
  MAX_MODEL_LEN: 4096
  MAX_NUM_SEQS: 16
  MAX_NUM_BATCHED_TOKENS: 2048
args:
  dtype: float32
  enforce-eager: true
  kv-cache-memory-bytes: 512M
  enable-prompt-tokens-details: true
  enable-auto-tool-choice: true
  tool-call-parser: hermes
essential: [dtype, enforce-eager]
env:
  VLLM_HOST_IP: 127.0.0.1
  GLOO_SOCKET_IFNAME: lo
  OMP_WAIT_POLICY: PASSIVE  # spinning threads are several times slower when other work shares the cores
capabilities: [chat, json-schema]
evidence:
  - kind: served-on-cpu
    detail: The tests serve it in a container and natively, on x86-64.
