# yaml-language-server: $schema=recipe.schema.json
extends: deepseek-v4-flash-exl3-k2
description: DeepSeek-V4-Flash-Vision-Exp on one Spark, with image input and experts in 2 or 3-bit EXL3
model:
  repo: wrldsuksgo2mars/DeepSeek-V4-Flash-Vision-Exp-EXL3-K2.2-D2-v1
  revision: 8347bfb8776287ef2dcab2b46e9f15c655825c3a
  size_gb: 91.8
  architecture: DeepseekV4ForCausalLM  # vLLM adds the vision tower to a configuration that describes one
  heads: 64
  max_context: 1048576
  byte_budget: [{drafted: 0, gb: 9.6}, {drafted: 1, gb: 11.3}, {drafted: 3, gb: 13.2}]  # docs/measuring.md
settings:
  GPU_MEMORY_UTILIZATION: 0.88
  DSPARK_TOKENS: 3  # its author's choice
  MAX_IMAGES:
    default: 8
    minimum: 0
    maximum: 16
    description: Images in one request; 0 leaves the vision tower out
args:
  limit-mm-per-prompt: {image: "{{ MAX_IMAGES }}"}
  mm-encoder-attn-backend: TORCH_SDPA  # FlashAttention comes as PTX only, which would need a newer driver
  mm-processor-cache-gb: 0  # it would take 4 GiB in each of two processes, from the memory that the GPU uses
  # DeepSeek's own values. An earlier revision's config.json lacks them.
  hf-overrides:
    vision_n_layers: 32
    vision_dim: 1024
    vision_n_heads: 16
    vision_inter_dim: 2816
    vision_patch_size: 14
    vision_rope_theta: 10000.0
    vision_downsample_ratio: 3
    vision_max_n_token: 384
    vision_min_pixels: 147456
    vision_max_wh_ratio: 8
evidence:
  - kind: engine-on-gpu
    detail: >-
      On an H200, vLLM 0.36.0 serves four random layers of the real size with this command, at a shorter context,
      with our kernels, CUDA graphs and the drafter. They match Transformers', and with images a float32 tower.
      The whole model has not run. Attention there is FlashMLA; a Spark uses FlashInfer.
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: our loader
      reads files without data, and no kernel runs. The real checkpoint has not been loaded.
  - kind: reported
    detail: >-
      This checkpoint on one Spark, on a fork of vLLM with other kernels: 40.5 tok/s on code and 24.5 on a story
      (median of five, greedy).
    source: tpurtell/ds4-mia-exl3-k2-1spark, 20260903-mia-all-four-compare.md
