"""Keeps vLLM up without looping, and says what went wrong. `main.supervise` is the way in."""
