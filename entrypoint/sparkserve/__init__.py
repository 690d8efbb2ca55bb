"""Serve large language models with vLLM on NVIDIA DGX Spark."""

from sparkserve import _moved

__version__ = "0.1.0"

_moved.install()
