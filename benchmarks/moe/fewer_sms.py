"""Runs our kernels on as many SMs as a GB10 has, to see whether their arithmetic keeps up with its memory."""

import ctypes
import dataclasses
from functools import cache

import torch
from torch.cuda.green_contexts import GreenContext

from sparkserve_mods.moe.kernels import DECODE_ROWS, KernelLayer, Kernels, Module

GB10_SMS = 48
GB10_PEAK_GB_S = 273
"""From NVIDIA's data sheet. No kernel reads faster."""


def available() -> bool:
    return _all_sms() > GB10_SMS


@cache
def _context() -> GreenContext:
    return GreenContext.create(num_sms=GB10_SMS, device_id=torch.cuda.current_device())


@cache
def stream() -> torch.cuda.Stream:
    """A stream with at most a GB10's SMs. What it captures into a graph stays on them."""
    return _context().Stream() if available() else torch.cuda.Stream()


def narrowed(layers: list[KernelLayer]) -> list[KernelLayer]:
    """The same layers, with the launch shapes that they choose for a GB10's SMs."""
    from sparkserve_mods.moe.driver import CudaModule

    whole = layers[0].kernels
    module = _Narrowed(CudaModule(whole.program, whole.device))
    kernels = Kernels(whole.program, module, DECODE_ROWS, whole.device, [whole])
    return [dataclasses.replace(layer, kernels=kernels) for layer in layers]


def _all_sms() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


@dataclasses.dataclass(frozen=True)
class _Narrowed:
    module: Module

    def resident_blocks(self, name: str) -> int:
        return self.module.resident_blocks(name) // _all_sms() * GB10_SMS

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        argument: ctypes.Structure,
        *,
        early: bool = False,
    ) -> None:
        self.module.launch(name, grid, threads, argument, early=early)
