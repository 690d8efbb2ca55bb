"""What the mods for DeepSeek V4 share: the table of tensors, strict loading and the model classes."""
