"""Compiles DeepSeek V4's kernels side by side, before its weights load."""
