"""The routed-expert layer in plain PyTorch: what a CPU serves with, and the kernels' oracle."""

import torch

from sparkserve_mods.moe.exl3 import Exl3Experts
from sparkserve_mods.moe.hybrid import HybridExperts

Experts = Exl3Experts | HybridExperts


def forward(
    experts: Experts, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
) -> torch.Tensor:
    """The weighted sum over each row's experts, in float32. Slots with a negative id add nothing."""
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, slots = torch.where(topk_ids == expert)
        gate_matrix, up_matrix, down_matrix = experts.dequantize(expert)
        inputs = x[rows].float()
        gate, up = inputs @ gate_matrix.T, inputs @ up_matrix.T
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        outputs = (torch.nn.functional.silu(gate) * up) @ down_matrix.T
        out.index_add_(0, rows, outputs * topk_weights[rows, slots, None].float())
    return out


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 distance as a share of the expected norm; NaN if either holds one."""
    return float((found.double() - expected.double()).norm() / expected.double().norm())
