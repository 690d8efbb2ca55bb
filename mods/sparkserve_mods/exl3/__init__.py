"""Checkpoints in EXL3: exllamav3's own layout for any architecture, and DeepSeek V4 with EXL3 experts."""
