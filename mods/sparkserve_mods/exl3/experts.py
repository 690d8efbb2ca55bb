"""The vLLM MoE method for routed experts in EXL3, at the rates that a checkpoint gives them."""

from typing import Any

import torch

from sparkserve_mods.exl3.inventory import BLOCK, padded
from sparkserve_mods.moe import supported
from sparkserve_mods.moe.exl3 import Exl3Experts, MixedExl3Experts, Rates
from sparkserve_mods.moe.method import LoadError, PackedExpertsMethod
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.supported import TILE
from sparkserve_mods.moe.tensors import TensorSpec
from sparkserve_mods.shards import Slot


def marker_problem(name: str, codebook: str, tensor: torch.Tensor) -> str | None:
    """What is wrong with the tensor that names a matrix's codebook."""
    found, expected = int(tensor) & 0xFFFFFFFF, supported.MARKERS[codebook]
    if found == expected:
        return None
    return f"{name} is {found:#x}, expected the {codebook.upper()} codebook's multiplier {expected:#x}"


class Exl3Method(PackedExpertsMethod):
    """Without `rates`, every matrix is K2 with the MCG codebook, and the parameters are stacked by expert.

    Ranks share the experts' width in whole blocks of the rotation, so their shares may differ by one block.
    `width` is the checkpoint's, for a model that has padded its own.
    """

    container = Exl3Experts

    def __init__(
        self,
        moe: Any,
        rates: Rates | None = None,
        codebook: str = "mcg",
        *,
        bias: bool = False,
        width: int | None = None,
    ) -> None:
        super().__init__(moe)
        if rates is None and (codebook != "mcg" or bias):
            raise ValueError("another codebook than mcg, or a bias, needs `rates`")
        self._rates, self._codebook, self._bias = rates, codebook, bias
        self._views: MixedExl3Experts | None = None
        width = width or moe.intermediate_size
        blocks = padded(width) // BLOCK
        if blocks < moe.tp_size:
            problem = (
                f"experts {width} wide do not split over {moe.tp_size} ranks "
                f"in blocks of {BLOCK}; change --tensor-parallel-size"
            )
            raise LoadError.of("exl3", [problem])
        self._channels = range(*(blocks * (moe.tp_rank + i) // moe.tp_size * BLOCK for i in (0, 1)))

    def maybe_roundup_sizes(self, hidden_size: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """This rank's width. `apply` pads the inputs itself: vLLM would pad a router's input too."""
        return hidden_size, len(self._channels)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        hidden = x.shape[1]
        if not (padding := padded(hidden) - hidden):
            return super().apply(layer, x, *args, **kwargs)
        wider = torch.nn.functional.pad(x, (0, padding))
        return super().apply(layer, wider, *args, **kwargs)[:, :hidden].contiguous()

    def _specs(self, count: int, hidden: int, width: int) -> dict[str, TensorSpec]:
        hidden = padded(hidden)
        if self._rates is None:
            return super()._specs(count, hidden, width)
        if len(self._rates) != count:
            problem = f"it has {len(self._rates)} experts in a layer, and config.json describes {count}"
            raise LoadError.of("exl3", [problem])
        return MixedExl3Experts.specs(self._rates, hidden, width, bias=self._bias)

    def experts(self, layer: torch.nn.Module) -> Experts:
        if self._rates is None:
            return super().experts(layer)
        return self._mixed(layer, self._rates)

    def _mixed(self, layer: torch.nn.Module, rates: Rates) -> MixedExl3Experts:
        tensors = {field: value.data for field, value in self.parameters(layer).items()}
        return MixedExl3Experts(**tensors, rates=rates, codebook=self._codebook)

    def place(
        self, layer: torch.nn.Module, name: str, slot: Slot, tensor: torch.Tensor, start: int = 0
    ) -> None:
        """Copy what this rank needs of a tensor, which holds the expert's channels from `start` on."""
        self._require_unpacked()
        if slot.field in supported.MARKERS:
            if problem := marker_problem(name, slot.field, tensor):
                raise LoadError.of("exl3", [problem])
            return
        target, axis = self._target(layer, slot), slot.split_axis
        if axis is not None:
            unit = TILE if slot.field.endswith("_trellis") else 1
            own, given = self._channels.start // unit, start // unit
            first, last = max(own, given), min(own + target.shape[axis], given + tensor.shape[axis])
            if first >= last:
                return
            target = target.narrow(axis, first - own, last - first)
            tensor = tensor.narrow(axis, first - given, last - first)
        if target.shape != tensor.shape:
            problem = f"{name} gives this rank the shape {list(tensor.shape)}, expected {list(target.shape)}"
            raise LoadError.of("exl3", [problem])
        if slot.field == "w2_bias" and self.moe.tp_rank:
            target.zero_()  # the ranks' results are added up
        else:
            self._copy_share(target, tensor, None)

    def _target(self, layer: torch.nn.Module, slot: Slot) -> torch.Tensor:
        if self._rates is None or not slot.field.endswith("_trellis"):
            return getattr(layer, slot.field).data[slot.within]
        if self._views is None or self._views.w2_trellis.data_ptr() != layer.w2_trellis.data_ptr():
            self._views = self._mixed(layer, self._rates)
        expert, *inner = slot.within
        return self._views.matrix(expert, self._views.projections[inner[0] if inner else -1]).trellis
