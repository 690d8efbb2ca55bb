"""The caches' Triton kernels. They need PyTorch and Triton, and nothing of vLLM."""
