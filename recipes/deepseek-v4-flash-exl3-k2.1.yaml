# yaml-language-server: $schema=recipe.schema.json
extends: deepseek-v4-flash-exl3-k2
description: DeepSeek-V4-Flash-0731 on one Spark, with each expert's matrices in 2 or 3-bit EXL3
model:
  repo: wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2.1-D2.2-calibrated-v3
  revision: 7827301eed170e2a5e394f45a13cc66561c601ed
  size_gb: 87.9  # computed from the tensors' shapes, and the 3,763 matrices that its author lists as K3
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
  byte_budget: [{drafted: 0, gb: 9.5}, {drafted: 1, gb: 11.4}, {drafted: 5, gb: 15.0}]  # docs/measuring.md
evidence:
  - kind: served-on-cpu
    detail: >-
      A tiny random checkpoint in this format is served on a CPU without the drafter, with logprobs that
      match Transformers'.
  - kind: engine-on-gpu
    detail: >-
      On an H200, vLLM 0.36.0 serves four random layers of the real size with this command, at a shorter context,
      with our kernels, CUDA graphs and the drafter. They match Transformers'.
      The whole model has not run. Attention there is FlashMLA; a Spark uses FlashInfer.
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: our loader
      reads files without data, and no kernel runs. The real checkpoint has not been loaded.
  - kind: reported
    detail: >-
      This checkpoint on one Spark, on a fork of vLLM with other kernels: 52.6 tok/s on code and 23.1 on a story
      (median of five, greedy).
    source: tpurtell/ds4-mia-exl3-k2-1spark, 20260903-mia-all-four-compare.md
