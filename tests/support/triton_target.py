"""Compiles, for a GPU that is not here, every Triton kernel that some code launches."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction


@contextmanager
def compiling_for(capability):
    """Launches compile and do not run. Yields the list of the different kernels, which grows."""
    kernels, run = [], JITFunction.run
    absent = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
    )

    def compile_only(function, *args, warmup, **kwargs):
        if (kernel := run(function, *args, warmup=True, **kwargs)) not in kernels:
            kernels.append(kernel)

    with patch.object(driver, "_active", absent), patch.object(JITFunction, "run", compile_only):
        yield kernels
