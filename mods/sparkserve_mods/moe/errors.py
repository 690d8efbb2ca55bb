"""Errors of the GPU path."""


class KernelError(RuntimeError):
    """The kernels cannot be compiled, loaded or launched on this machine."""


class SelfTestError(KernelError):
    """The kernels disagree with the reference on this GPU."""
