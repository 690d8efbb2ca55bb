"""The containers of a layer's EXL3 experts."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch

from sparkserve_mods.moe import supported
from sparkserve_mods.moe.supported import TILE
from sparkserve_mods.moe.tensors import TensorSpec, check_tensors, check_widths, tensors_of
from sparkserve_mods.moe.trellis import codebook_values as codebook
from sparkserve_mods.moe.trellis import dequantize, inner_matrix, tile_states

__all__ = [
    "MCG_MULTIPLIER",
    "Exl3Experts",
    "Exl3Matrix",
    "MixedExl3Experts",
    "Rates",
    "codebook",
    "dequantize",
    "inner_matrix",
    "tile_states",
]

MCG_MULTIPLIER = supported.MARKERS["mcg"]
_PROJECTIONS = ("gate", "up", "down")

Rates = Sequence[Sequence[float]]
"""For each expert, the bits a weight of gate, up and down; or of up and down, if there is no gate."""


class Exl3Matrix(NamedTuple):
    """One projection of one expert, in the checkpoint's shapes. These are views, for a loader to fill."""

    trellis: torch.Tensor
    suh: torch.Tensor
    svh: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True, eq=False)
class MixedExl3Experts:
    """One layer's experts, with a rate for each expert and projection.

    The two trellis fields are flat: each matrix follows the last, with no padding. Axis 1 of the other
    `w13_*` fields is gate, up; or only up.
    """

    w13_trellis: torch.Tensor
    w13_suh: torch.Tensor
    w13_svh: torch.Tensor
    w2_trellis: torch.Tensor
    w2_suh: torch.Tensor
    w2_svh: torch.Tensor
    rates: Rates
    codebook: str
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rates", tuple(tuple(row) for row in self.rates))
        if problems := supported.codebook_problems([self.codebook]):
            raise ValueError(problems[0])
        if (self.w13_bias is None) != (self.w2_bias is None):
            raise ValueError("w13_bias and w2_bias go together; give zeros for the one that is absent")
        check_tensors(self, self.specs(self.rates, self.hidden, self.width, bias=self.w2_bias is not None))

    @staticmethod
    def specs(rates: Rates, hidden: int, width: int, *, bias: bool = False) -> dict[str, TensorSpec]:
        """Shape and dtype of every tensor field, for experts of `hidden` x `width`."""
        problems = supported.size_problems(hidden, width) + supported.rate_problems(itertools.chain(*rates))
        if {len(row) for row in rates} not in ({2}, {3}):
            problems.append("every expert needs three rates (gate, up, down), or every expert two (up, down)")
        if problems:
            raise ValueError("; ".join(problems))
        count, inner, one_bit = len(rates), len(rates[0]) - 1, hidden * width // TILE
        specs = {
            "w13_trellis": TensorSpec((int(one_bit * sum(sum(row[:-1]) for row in rates)),), torch.int16),
            "w13_suh": TensorSpec((count, inner, hidden), torch.float16),
            "w13_svh": TensorSpec((count, inner, width), torch.float16),
            "w2_trellis": TensorSpec((int(one_bit * sum(row[-1] for row in rates)),), torch.int16),
            "w2_suh": TensorSpec((count, width), torch.float16),
            "w2_svh": TensorSpec((count, hidden), torch.float16),
        }
        return specs | ({"w13_bias": specs["w13_svh"], "w2_bias": specs["w2_svh"]} if bias else {})

    @classmethod
    def empty(
        cls,
        rates: Rates,
        hidden: int,
        width: int,
        codebook: str,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
    ) -> Self:
        specs = cls.specs(rates, hidden, width, bias=bias)
        tensors = {
            name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in specs.items()
        }
        return cls(**tensors, rates=rates, codebook=codebook)

    @property
    def count(self) -> int:
        return len(self.rates)

    @property
    def hidden(self) -> int:
        return self.w2_svh.shape[-1]

    @property
    def width(self) -> int:
        return self.w2_suh.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.w2_svh.device

    @property
    def projections(self) -> tuple[str, ...]:
        return _PROJECTIONS[-len(self.rates[0]) :]

    @cached_property
    def starts(self) -> list[list[int]]:
        """Like `rates`: the index in its trellis field at which each matrix starts."""
        one_bit, inner, down, starts = self.hidden * self.width // TILE, 0.0, 0.0, []
        for row in self.rates:
            *firsts, inner = itertools.accumulate(row[:-1], initial=inner)
            starts.append([int(one_bit * first) for first in (*firsts, down)])
            down += row[-1]
        return starts

    def matrix(self, expert: int, projection: str) -> Exl3Matrix:
        """`projection` is one of `projections`."""
        index = self.projections.index(projection)
        place: tuple[int, ...]
        if projection == "down":
            flat, suh, svh, bias, place = self.w2_trellis, self.w2_suh, self.w2_svh, self.w2_bias, (expert,)
        else:
            flat, suh, svh, bias = self.w13_trellis, self.w13_suh, self.w13_svh, self.w13_bias
            place = (expert, index)
        shape = suh.shape[-1] // TILE, svh.shape[-1] // TILE, int(TILE * self.rates[expert][index])
        trellis = flat.narrow(0, self.starts[expert][index], math.prod(shape))
        return Exl3Matrix(trellis.view(shape), suh[place], svh[place], None if bias is None else bias[place])

    def dequantize(self, expert: int) -> tuple[torch.Tensor, ...]:
        """Each of `projections` of one expert in float32, `[outputs, inputs]` as in `nn.Linear`."""
        matrices = (self.matrix(expert, projection) for projection in self.projections)
        return tuple(dequantize(each.trellis, each.suh, each.svh, self.codebook).T for each in matrices)


@dataclass(frozen=True, eq=False)
class Exl3Experts:
    """One layer's experts at rate 2 with the MCG codebook, stacked. Axis 1 of `w13_*` is gate, up."""

    w13_trellis: torch.Tensor
    w13_suh: torch.Tensor
    w13_svh: torch.Tensor
    w2_trellis: torch.Tensor
    w2_suh: torch.Tensor
    w2_svh: torch.Tensor

    def __post_init__(self) -> None:
        check_tensors(self, self.specs(self.count, self.hidden, self.width))

    @staticmethod
    def specs(count: int, hidden: int, width: int) -> dict[str, TensorSpec]:
        """Shape and dtype of every field, for `count` experts of `hidden` x `width`."""
        check_widths(hidden, width, supported.SIZE_MULTIPLE)
        return {
            "w13_trellis": TensorSpec((count, 2, hidden // TILE, width // TILE, 32), torch.int16),
            "w13_suh": TensorSpec((count, 2, hidden), torch.float16),
            "w13_svh": TensorSpec((count, 2, width), torch.float16),
            "w2_trellis": TensorSpec((count, width // TILE, hidden // TILE, 32), torch.int16),
            "w2_suh": TensorSpec((count, width), torch.float16),
            "w2_svh": TensorSpec((count, hidden), torch.float16),
        }

    @property
    def count(self) -> int:
        return self.w2_svh.shape[0]

    @property
    def hidden(self) -> int:
        return self.w2_svh.shape[-1]

    @property
    def width(self) -> int:
        return self.w2_suh.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.w2_svh.device

    def as_mixed(self) -> MixedExl3Experts:
        """The same memory in the general container."""
        flat = {"w13_trellis": self.w13_trellis.view(-1), "w2_trellis": self.w2_trellis.view(-1)}
        return MixedExl3Experts(**tensors_of(self) | flat, rates=[(2, 2, 2)] * self.count, codebook="mcg")

    def dequantize(self, expert: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gate, up and down of one expert in float32, each `[outputs, inputs]` as in `nn.Linear`."""
        gate, up = map(dequantize, self.w13_trellis[expert], self.w13_suh[expert], self.w13_svh[expert])
        return gate.T, up.T, dequantize(self.w2_trellis[expert], self.w2_suh[expert], self.w2_svh[expert]).T
