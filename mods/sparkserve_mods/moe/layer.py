"""What a serving engine calls: `prepare` once per layer after loading, then the layer's `forward`."""

from dataclasses import dataclass
from typing import Protocol

import torch

from sparkserve_mods.moe import reference
from sparkserve_mods.moe.activation import SILU, Activation
from sparkserve_mods.moe.kernels import KernelLayer, Kernels
from sparkserve_mods.moe.packing import pack
from sparkserve_mods.moe.program import Program
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.selftest import SelfTest


class Layer(Protocol):
    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
    ) -> torch.Tensor:
        """The routed sum `[rows, hidden]` in `x`'s dtype. Slots with id -1 add nothing."""


@dataclass(frozen=True)
class ReferenceLayer:
    experts: Experts
    activation: Activation = SILU

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
    ) -> torch.Tensor:
        return reference.forward(self.experts, x, topk_ids, topk_weights, limit, self.activation).to(x.dtype)


def prepare(
    experts: Experts, *, top_k: int, max_rows: int, self_test: bool = True, activation: Activation = SILU
) -> Layer:
    """Make a loaded layer ready to run, and to be captured in a CUDA graph.

    On a GPU this reorders the tensors in place: afterwards only the returned layer can read them.
    `max_rows` sizes the scratch memory; longer batches still work. Raises `KernelError`, or its subclass
    `SelfTestError` if the kernels disagree with the reference.
    """
    if max_rows < 1:
        raise ValueError(f"max_rows is {max_rows}; it must be at least 1")
    if activation.gated != reference.is_gated(experts):
        raise ValueError(
            f"the activation {activation.name} is for experts {'with' if activation.gated else 'without'} "
            "a gate, and these are not"
        )
    if experts.device.type != "cuda":
        return ReferenceLayer(experts, activation)
    kernels = _shared_kernels(Program.of(experts, top_k), max_rows, experts.device)
    test = SelfTest.record(experts, top_k, activation) if self_test else None
    layer = KernelLayer(kernels, pack(experts), activation)
    if test is not None:
        test.check(layer)
    return layer


_loaded: dict[tuple[Program, int, torch.device], Kernels] = {}


def _shared_kernels(program: Program, max_rows: int, device: torch.device) -> Kernels:
    """Return the kernels that all layers of a shape share.

    They are never freed, because graphs hold their addresses.
    """
    from sparkserve_mods.moe.driver import CudaModule  # a CPU-only PyTorch has no CUDA bindings

    key = program, max_rows, device
    if key not in _loaded:
        others = [kernels for kernels in _loaded.values() if kernels.device == device]
        _loaded[key] = Kernels(program, CudaModule(program, device), max_rows, device, others)
    return _loaded[key]
