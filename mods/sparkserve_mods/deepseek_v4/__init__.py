"""What the two 2-bit DeepSeek V4 mods share: the table of tensors, strict loading and the MoE method."""
