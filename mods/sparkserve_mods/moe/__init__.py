"""Routed experts in two 2-bit formats: a PyTorch reference and CUDA kernels. Needs no vLLM."""
