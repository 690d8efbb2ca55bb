# yaml-language-server: $schema=recipe.schema.json
format: 1
description: MiniMax-M3 in int4 on two Sparks, with the lossy KVarN cache, for the longest context
extends: minimax-m3-nvfp4-2x
settings:
  DRAFT_TOKENS:
    default: 0
    minimum: 0
    maximum: 3
    description: Tokens drafted in each step; the drafter's weights and cache shorten the context
args:
  kv-cache-dtype: kvarn_k4v2_g128
  speculative-config: >-
    {{ {'method': 'eagle3', 'model': drafter.repo, 'revision': drafter.revision,
    'num_speculative_tokens': DRAFT_TOKENS} if DRAFT_TOKENS else none }}
cautions:
  - MiniMax-M3's licence restricts commercial use. Read it in the model's repository.
  - The KVarN cache is lossy, and its cost to this model is unmeasured. See docs/kv-caches.md.
evidence:
  - kind: engine-on-gpu
    detail: >-
      On an H200, vLLM 0.36.0 serves three layers at the published widths with this cache, CUDA graphs and the
      drafter: on one rank, with random weights, and with Triton in place of Marlin.
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs.
  - kind: reported
    detail: >-
      This checkpoint with another implementation of KVarN on two Sparks, on a patched vLLM and without a
      drafter: room for 243K to 314K tokens at a share of 0.93.
    source: a3refaat/spark-vllm-docker, recipes/minimax-m3-w4a16-gptq-kvarn.yaml
