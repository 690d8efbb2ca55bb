# yaml-language-server: $schema=recipe.schema.json
format: 1
description: A multilingual embedder, small enough to run beside a chat model
model:
  repo: Qwen/Qwen3-Embedding-0.6B
  revision: 97b0c614be4d77ee51c0cef4e5f07c00f9eb65b3  # as several owners report it; not checked against the Hub
  size_gb: 1.19
  architecture: Qwen3ForCausalLM
  heads: 16
  max_context: 32768
settings:
  MAX_MODEL_LEN: 8192
  GPU_MEMORY_UTILIZATION: 0.06
  MAX_NUM_SEQS: 16
  MAX_NUM_BATCHED_TOKENS: 8192
args:
  runner: pooling
essential: [runner]
capabilities: [embedding]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: Published for one Spark on the image vllm-node, with a context of 4,096 and a share of 0.05.
    source: wentbackward/spark-vllm-docker, recipes/qwen3-embedding-0.6b.yaml
