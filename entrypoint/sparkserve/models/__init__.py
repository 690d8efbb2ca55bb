"""What a model's configuration says: whether vLLM can serve it, in how much memory, and with which recipe."""
