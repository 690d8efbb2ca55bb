"""What a serving engine calls: `prepare` once per layer after loading, then the layer's `forward`."""

from dataclasses import dataclass
from typing import Protocol

import torch

from sparkserve_mods.moe import reference
from sparkserve_mods.moe.reference import Experts


class Layer(Protocol):
    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
    ) -> torch.Tensor:
        """The routed sum `[rows, hidden]` in `x`'s dtype. Slots with id -1 add nothing."""


@dataclass(frozen=True)
class ReferenceLayer:
    experts: Experts

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
    ) -> torch.Tensor:
        return reference.forward(self.experts, x, topk_ids, topk_weights, limit).to(x.dtype)


def prepare(experts: Experts, *, top_k: int, max_rows: int, self_test: bool = True) -> Layer:
    """Make a loaded layer ready to run."""
    if experts.device.type != "cuda":
        return ReferenceLayer(experts)
    raise NotImplementedError("the GPU kernels are not built yet")
