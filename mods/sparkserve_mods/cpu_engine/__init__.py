"""The CUDA build of vLLM on a CPU: its CPU model runner, with the missing operators in plain PyTorch."""
