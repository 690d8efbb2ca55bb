"""Weights: fetching, verifying and checking a checkpoint before vLLM loads it."""
