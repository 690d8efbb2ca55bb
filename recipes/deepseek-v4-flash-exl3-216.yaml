# yaml-language-server: $schema=recipe.schema.json
extends: deepseek-v4-flash-exl3-k2
description: DeepSeek-V4-Flash-0731 pruned to 216 experts in 3-bit EXL3, on one Spark, with a 64-expert drafter
model:
  repo: 0xSero/deepseek-v4-flash-0731-spark
  revision: 22f28d32b9b29b4352eaa380ff8c2c170b2847ab
  size_gb: 106.8  # computed from the tensors' shapes
  on_disk_gb: {exl3: 6.8}  # the drafter's other experts, and the scales that each slice repeats
  architecture: DeepseekV4ForCausalLM
  heads: 64
  max_context: 1048576
  byte_budget: [{drafted: 0, gb: 10.2}, {drafted: 1, gb: 12.9}, {drafted: 5, gb: 18.1}]  # docs/measuring.md
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.9
  MAX_NUM_SEQS: 4
args:
  hf-overrides: {dspark_n_routed_experts: 64}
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
      This checkpoint on one Spark, on its author's fork of vLLM with other kernels: a median of 38.1 tok/s over
      five 512-token code answers, without the first token.
    source: 0xSero/deepseek-v4-flash-0731-spark-sparkinfer, VALIDATION.md
