"""Loads a program onto a GPU and launches its kernels on PyTorch's current stream."""

import ctypes
from typing import Any

import torch
from cuda.bindings import driver

from sparkserve_mods.moe.compiler import cached_cubin
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.program import THREADS, Program


class CudaModule:
    def __init__(self, program: Program, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        if properties.major < 8:
            raise KernelError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}; "
                "the MoE kernels need 8.0 or later"
            )
        cubin = cached_cubin(program, f"sm_{properties.major}{properties.minor}")
        self._device = device
        self._shared_bytes = program.dynamic_shared_bytes()
        self._functions = {}
        self._resident_blocks = {}
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # makes PyTorch's context this thread's
            module = _checked("loading", driver.cuModuleLoadData(cubin))
            for name, size in self._shared_bytes.items():
                function = self._functions[name] = _checked(
                    name, driver.cuModuleGetFunction(module, name.encode())
                )
                _checked(name, driver.cuFuncSetAttribute(function, limit, size))
                per_sm = _checked(
                    name, driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, THREADS, size)
                )
                self._resident_blocks[name] = per_sm * properties.multi_processor_count

    def resident_blocks(self, name: str) -> int:
        """How many blocks of this kernel the GPU runs at once."""
        return self._resident_blocks[name]

    def launch(self, name: str, grid: tuple[int, int], threads: int, argument: ctypes.Structure) -> None:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        arguments = ctypes.c_void_p(ctypes.addressof(argument))
        shape = (*grid, 1, threads, 1, 1, self._shared_bytes[name])
        _checked(
            name, driver.cuLaunchKernel(self._functions[name], *shape, stream, ctypes.addressof(arguments), 0)
        )


def _checked(subject: str, returned: tuple[Any, ...]) -> Any:
    """The value of a driver call, which follows its status."""
    if returned[0] != driver.CUresult.CUDA_SUCCESS:
        raise KernelError(f"MoE kernels, {subject}: the CUDA driver reports {returned[0].name}")
    return returned[-1]
