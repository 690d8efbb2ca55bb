# yaml-language-server: $schema=recipe.schema.json
format: 1
description: A multilingual reranker, small enough to run beside a chat model
model:
  repo: BAAI/bge-reranker-v2-m3
  revision: 953dc6f6f85a1b2dbfca4c34a2796e7dde08d41e  # as several owners report it; not checked against the Hub
  size_gb: 2.27
  architecture: XLMRobertaForSequenceClassification
  heads: 16
  max_context: 8192
settings:
  MAX_MODEL_LEN: 8192
  GPU_MEMORY_UTILIZATION: 0.05
  MAX_NUM_SEQS: 16
args:
  runner: pooling
essential: [runner]
capabilities: [rerank]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
