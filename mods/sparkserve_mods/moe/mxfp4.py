"""MXFP4 as DeepSeek releases it: the container and the reference decoder."""

from dataclasses import dataclass

import torch

from sparkserve_mods.moe import supported
from sparkserve_mods.moe.tensors import TensorSpec, check_tensors, check_widths

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Mxfp4Experts:
    """One layer's experts as the checkpoint's bytes, stacked. Axis 1 of `w13_*` is gate's rows, then up's.

    A byte of codes holds two E2M1 numbers, the first in its low half. A byte of scales is the E8M0 factor
    of 32 inputs.
    """

    w13_codes: torch.Tensor
    w13_scales: torch.Tensor
    w2_codes: torch.Tensor
    w2_scales: torch.Tensor

    def __post_init__(self) -> None:
        check_tensors(self, self.specs(self.count, self.hidden, self.width))

    @staticmethod
    def specs(count: int, hidden: int, width: int) -> dict[str, TensorSpec]:
        """Shape and dtype of every field, for `count` experts of `hidden` x `width`."""
        check_widths(hidden, width, supported.SIZE_MULTIPLE)
        return {
            "w13_codes": TensorSpec((count, 2 * width, hidden // 2), torch.uint8),
            "w13_scales": TensorSpec((count, 2 * width, hidden // GROUP), torch.uint8),
            "w2_codes": TensorSpec((count, hidden, width // 2), torch.uint8),
            "w2_scales": TensorSpec((count, hidden, width // GROUP), torch.uint8),
        }

    @property
    def count(self) -> int:
        return self.w2_codes.shape[0]

    @property
    def hidden(self) -> int:
        return self.w13_codes.shape[-1] * 2

    @property
    def width(self) -> int:
        return self.w2_codes.shape[-1] * 2

    @property
    def device(self) -> torch.device:
        return self.w2_codes.device

    def dequantize(self, expert: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gate, up and down of one expert in float32, each `[outputs, inputs]` as in `nn.Linear`."""
        gate, up = dequantize(self.w13_codes[expert], self.w13_scales[expert]).chunk(2)
        return gate, up, dequantize(self.w2_codes[expert], self.w2_scales[expert])


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Float32 `[..., inputs]` from `codes` `[..., inputs / 2]` and `scales` `[..., inputs / 32]`."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=codes.device)
    values = torch.cat((magnitudes, -magnitudes))[torch.stack((codes & 15, codes >> 4), -1).long()]
    factors = scales.view(torch.float8_e8m0fnu).float()
    return (values.view(*scales.shape, GROUP) * factors[..., None]).flatten(-2)
