"""The routed-expert layer in plain PyTorch: what a CPU serves with, and the kernels' oracle."""

import torch
from torch.nn import functional

from sparkserve_mods.moe.activation import SILU, Activation, Curve, Formula
from sparkserve_mods.moe.exl3 import Exl3Experts, MixedExl3Experts
from sparkserve_mods.moe.hybrid import HybridExperts
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts

Experts = Exl3Experts | MixedExl3Experts | HybridExperts | Mxfp4Experts


def forward(
    experts: Experts,
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    limit: float | None,
    activation: Activation = SILU,
) -> torch.Tensor:
    """The weighted sum over each row's experts, in float32. Slots with a negative id add nothing."""
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, slots = torch.where(topk_ids == expert)
        matrices = experts.dequantize(expert)
        *inner, down = zip(matrices, _biases(experts, expert) or [None] * len(matrices), strict=True)
        inputs = x[rows].float()
        hidden = activate(activation.formula(limit), *(functional.linear(inputs, *each) for each in inner))
        out.index_add_(0, rows, functional.linear(hidden, *down) * topk_weights[rows, slots, None].float())
    return out


def activate(formula: Formula, gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
    """Experts without a gate pass their one product as `gate`."""
    curve, limit, alpha, beta = formula
    match curve:
        case Curve.SWISH:
            gate = gate.clamp(max=limit)
            gate = gate * (alpha * gate).sigmoid()
        case Curve.CAPPED_SWISH:
            gate = functional.silu(gate).clamp(max=limit)
        case Curve.GELU:
            gate = functional.gelu(gate)
        case Curve.GELU_TANH:
            gate = functional.gelu(gate, approximate="tanh")
        case Curve.RELU2:
            gate = gate.relu().square()
        case Curve.SITU:
            gate = alpha * (gate / alpha).tanh() * gate.sigmoid()
    if up is None:
        return gate
    if curve == Curve.SITU:
        return gate * (beta * (up / beta).tanh() if beta > 0 else up)
    return gate * (up.clamp(-limit, limit) + beta)


def is_gated(experts: Experts) -> bool:
    return not isinstance(experts, MixedExl3Experts) or "gate" in experts.projections


def _biases(experts: Experts, expert: int) -> list[torch.Tensor]:
    if not isinstance(experts, MixedExl3Experts) or experts.w13_bias is None or experts.w2_bias is None:
        return []
    return [*experts.w13_bias[expert].float(), experts.w2_bias[expert].float()]


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 distance as a share of the expected norm; NaN if either holds one."""
    return float((found.double() - expected.double()).norm() / expected.double().norm())
