# yaml-language-server: $schema=recipe.schema.json
format: 1
description: Inkling 2 Mini on one Spark, with its own DSpark drafter
model:
  repo: thinkingmachines/Inkling-2-Mini
  revision: c9d028302cd0f035fdf8e7e91f089a4ce94d2195  # as several owners report it; not checked against the Hub
  size_gb: 20.1  # reported as 19.5 GB for the model and 0.64 for the drafter
  architecture: Inkling2LoopForConditionalGeneration
  heads: 24
  max_context: 1048576
settings:
  MAX_MODEL_LEN: 262144
  GPU_MEMORY_UTILIZATION: 0.8
  MAX_NUM_SEQS: 16
  MAX_NUM_BATCHED_TOKENS: 8192
  DSPARK_TOKENS:
    default: 7
    choices: [0, 7]
    description: Tokens drafted in each step; 0 turns the drafter off
args:
  enable-prompt-tokens-details: true
  reasoning-parser: inkling
  tool-call-parser: inkling
  enable-auto-tool-choice: true
  # The drafter is in the same repository, but does not inherit --revision.
  speculative-config: >-
    {{ {'method': 'dspark', 'num_speculative_tokens': DSPARK_TOKENS, 'draft_sample_method': 'probabilistic',
    'revision': model.revision} if DSPARK_TOKENS else none }}
  # While others are being answered, a long prompt is read 2048 tokens at a time, in every fourth step.
  long-prefill-token-threshold: 2048
  prefill-schedule-interval: 4
essential: [reasoning-parser, tool-call-parser, enable-auto-tool-choice]
warmup: [sampling]
capabilities: [chat, knowledge, tools, reasoning, json-schema, recall]
evidence:
  - kind: flags-accepted
    detail: >-
      With a few layers at the published width, vLLM 0.36.0 passes the simulated start for a GB10: the weights
      are dummies and no kernel runs.
  - kind: reported
    detail: >-
      An earlier commit of this model on one Spark, with this drafter, context and share, on vLLM's own image
      of a pre-release of 0.35: 61 tok/s for one user, as the mean of 8 kinds of prompt at temperature 0.
    source: tonyd2wild/Inkling-2-Mini-NVFP4-DGX-Spark, README.md
