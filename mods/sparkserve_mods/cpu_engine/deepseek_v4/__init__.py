"""The operators of vLLM's CPU build of DeepSeek V4. They serve to check loaders, not to be fast."""
