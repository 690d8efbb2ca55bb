# yaml-language-server: $schema=recipe.schema.json
extends: deepseek-v4.1-flash-4x
description: deepseek-v4.1-flash-4x with the newer weights of DeepSeek-V4.1-Flash-1017
model:
  repo: deepseek-ai/DeepSeek-V4.1-Flash-1017
  revision: 1bae0e1088993b9b82de08f59de5be5a34e42170  # as several owners report it; not checked against the Hub
  size_gb: 510
  on_disk_gb: {engram-disk: 203}
  architecture: DeepseekV41ForCausalLM
  heads: 64
  max_context: 1048576
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10, as the
      first rank: the weights are dummies and no kernel runs. Owners report the same tensors and config.json
      as the first release's, so the test uses that one's shapes.
  - kind: reported
    detail: Published for four Sparks on a fork of vLLM, with its own kernels and disk reader. No speed is given.
    source: eugr/spark-vllm-docker, recipes/4x-spark-cluster/deepseek-v4.1-flash-1017.yaml
