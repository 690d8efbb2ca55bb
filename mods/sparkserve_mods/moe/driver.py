"""Loads a program onto a GPU and launches its kernels on PyTorch's current stream."""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver

from sparkserve_mods.moe.compiler import cached_cubin
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.program import CudaProgram


class CudaModule:
    def __init__(self, program: CudaProgram, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        if properties.major < 8:
            raise KernelError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}; "
                f"the {program.title} need 8.0 or later"
            )
        cubin = cached_cubin(program, f"sm_{properties.major}{properties.minor}")
        self._title = program.title
        self._device = device
        self._starts_early = properties.major >= 9
        self._shared_bytes = program.dynamic_shared_bytes()
        self._functions = {}
        self._resident_blocks = {}
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes PyTorch's context this thread's
            module = self._checked("loading", driver.cuModuleLoadData(cubin))
            for name, size in self._shared_bytes.items():
                function = self._checked(name, driver.cuModuleGetFunction(module, name.encode()))
                self._checked(name, driver.cuFuncSetAttribute(function, limit, size))
                per_sm = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    function, program.threads(name), size
                )
                self._functions[name] = function
                self._resident_blocks[name] = self._checked(name, per_sm) * properties.multi_processor_count

    def resident_blocks(self, name: str) -> int:
        """How many blocks of this kernel the GPU runs at once."""
        return self._resident_blocks[name]

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        argument: ctypes.Structure,
        *,
        early: bool = False,
    ) -> None:
        """Queue a kernel.

        With `early` it may start before the previous kernel has ended, so every thread must call
        `await_previous_kernel()` before it touches memory that earlier kernels use.
        """
        stream = torch.cuda.current_stream(self._device).cuda_stream
        arguments = ctypes.c_void_p(ctypes.addressof(argument))
        function, size, address = self._functions[name], self._shared_bytes[name], ctypes.addressof(arguments)
        if early and self._starts_early:
            returned = driver.cuLaunchKernelEx(
                _early_launch(grid, threads, size, stream), function, address, 0
            )
        else:
            returned = driver.cuLaunchKernel(function, *grid, 1, threads, 1, 1, size, stream, address, 0)
        self._checked(name, returned)

    def _checked(self, subject: str, returned: tuple[Any, ...]) -> Any:
        """The value of a driver call, which follows its status."""
        if returned[0] != driver.CUresult.CUDA_SUCCESS:
            raise KernelError(f"{self._title}, {subject}: the CUDA driver reports {returned[0].name}")
        return returned[-1]


def _early_launch(
    grid: tuple[int, int], threads: int, shared_bytes: int, stream: int
) -> driver.CUlaunchConfig:
    """The configuration of a programmatic dependent launch."""
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], 1
    return config
