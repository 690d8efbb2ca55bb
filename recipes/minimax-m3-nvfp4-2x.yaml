# yaml-language-server: $schema=recipe.schema.json
format: 1
description: MiniMax-M3 in int4 on two Sparks, with the EAGLE-3 drafter and a lossy 4-bit cache
extends: minimax-m3-eagle3-2x
mods: [minimax-m3-indexer, minimax-m3-reasoning, eagle3-int4-embedding, packed-kv, minimax-m3-packed-kv]
args:
  attention-backend: PACKED_KV
  kv-cache-dtype: nvfp4
  attention-config: {indexer_kv_dtype: nvfp4}
cautions:
  - MiniMax-M3's licence restricts commercial use. Read it in the model's repository.
  - The nvfp4 cache is lossy, and its cost to this model is unmeasured. See docs/kv-caches.md.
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
      These checkpoints with nvfp4 caches on two Sparks, on a patched vLLM with b12x attention: a context of
      196,608 tokens at a share of 0.93.
    source: a3refaat/spark-vllm-docker, recipes/minimax-m3-w4a16-gptq-b12x-nvfp4-eagle3.yaml
