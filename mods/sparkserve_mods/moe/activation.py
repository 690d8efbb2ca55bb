"""The function between an expert's two products. Needs no PyTorch."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class Curve(IntEnum):
    """What is applied to gate, or to up where there is no gate. csrc/activation.cuh has the same numbers."""

    SWISH = 0
    CAPPED_SWISH = 1
    GELU = 2
    GELU_TANH = 3
    RELU2 = 4
    SITU = 5


CURVES = {
    "silu": Curve.SWISH,
    "swigluoai": Curve.SWISH,
    "swigluoai_uninterleave": Curve.SWISH,
    "swiglustep": Curve.CAPPED_SWISH,
    "gelu": Curve.GELU,
    "gelu_tanh": Curve.GELU_TANH,
    "relu2": Curve.RELU2,
    "situ": Curve.SITU,
    "silu_no_mul": Curve.SWISH,
    "gelu_no_mul": Curve.GELU,
    "gelu_tanh_no_mul": Curve.GELU_TANH,
    "relu2_no_mul": Curve.RELU2,
}
"""By the values of vLLM's `MoEActivation`."""

_OAI_ALPHA, _OAI_BETA, _USUAL_LIMIT = 1.702, 1.0, 7.0


class Formula(NamedTuple):
    """An activation with every number settled.

    `SWISH` is `g * sigmoid(alpha * g) * (u + beta)`, after g is capped and u clamped at `limit`.
    `CAPPED_SWISH` caps `g * sigmoid(g)` instead of g. `SITU` bounds g softly at `alpha`, and u at `beta`
    if that is positive.
    """

    curve: Curve
    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class Activation:
    """An activation as vLLM's `FusedMoEConfig` describes it. Each number acts only where it does in vLLM."""

    name: str = "silu"
    swiglu_alpha: float | None = None
    swiglu_beta: float | None = None
    situ_beta: float | None = None
    situ_linear_beta: float | None = None

    def __post_init__(self) -> None:
        if self.name not in CURVES:
            raise ValueError(f"the activation is {self.name}; the kernels have {', '.join(CURVES)}")
        if self.name == "situ" and not self.situ_beta:
            raise ValueError("the activation situ needs situ_beta")

    @property
    def gated(self) -> bool:
        return not self.name.endswith("_no_mul")

    def formula(self, limit: float | None) -> Formula:
        """`limit` is the layer's `swiglu_limit`."""
        curve, bound = CURVES[self.name], math.inf if limit is None else limit
        match self.name:
            case "silu":
                return Formula(curve, bound)
            case "swigluoai":
                return Formula(curve, _USUAL_LIMIT, _OAI_ALPHA, _OAI_BETA)
            case "swigluoai_uninterleave":
                alpha = 1.0 if self.swiglu_alpha is None else self.swiglu_alpha
                return Formula(curve, bound, alpha, self.swiglu_beta or 0.0)
            case "swiglustep":
                return Formula(curve, _USUAL_LIMIT if limit is None else limit)
            case "situ":
                assert self.situ_beta is not None
                return Formula(curve, alpha=self.situ_beta, beta=self.situ_linear_beta or 0.0)
        return Formula(curve)


SILU = Activation()
