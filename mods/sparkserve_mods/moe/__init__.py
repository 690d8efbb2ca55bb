"""Routed experts in packed formats: a PyTorch reference and CUDA kernels. Needs no vLLM."""
