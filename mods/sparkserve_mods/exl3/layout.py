"""The expert tensors of DeepSeek V4 in EXL3: four for each projection of each expert.

A checkpoint holds each matrix whole, or cut into slices for as many ranks as its maker used. The headers give
each matrix's rate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparkserve.weights.headers import TensorInfo
from sparkserve_mods.deepseek_v4.audit import check_headers
from sparkserve_mods.deepseek_v4.dimensions import ConfigError, Dimensions
from sparkserve_mods.deepseek_v4.layout import Entries, Expected, Format, Slot
from sparkserve_mods.moe.supported import RATES, SIZE_MULTIPLE, TILE, rate_problems

CODEBOOK_MARKER = "mcg"

_BITS = 2
_SLICING = "hybrid_tr3_tail"
"""The key of config.json that describes the slices."""


@dataclass(frozen=True)
class _Experts:
    """Lists a layer's expert tensors."""

    slices: int | None = None
    usual_rate: float = _BITS
    other_rates: Mapping[str, float] = field(default_factory=dict)
    """By the name of a matrix's trellis, or of its first slice's."""

    def __call__(self, prefix: str, layer: int, sizes: Dimensions) -> Entries:
        width = sizes.expert_width // (self.slices or 1)
        for expert in range(sizes.experts):
            for names, shape, slot in (
                (("gate_proj", "w1"), (sizes.hidden, width), Slot(layer, "w13", (expert, 0), split_axis=1)),
                (("up_proj", "w3"), (sizes.hidden, width), Slot(layer, "w13", (expert, 1), split_axis=1)),
                (("down_proj", "w2"), (width, sizes.hidden), Slot(layer, "w2", (expert,), split_axis=0)),
            ):
                pieces = self._pieces(prefix, expert, *names)
                rate = self.other_rates.get(f"{pieces[0]}.trellis", self.usual_rate)
                for number, piece in enumerate(pieces):
                    yield from _piece(
                        piece, shape, rate, slot, number * width, pieces[0] if pieces[1:] else None
                    )

    def _pieces(self, prefix: str, expert: int, whole: str, sliced: str) -> list[str]:
        if self.slices is None:
            return [f"{prefix}mlp.experts.{expert}.{whole}"]
        matrix = f"{prefix.removeprefix('model.')}ffn.experts.{expert}.{sliced}"
        return [f"{matrix}.rank{number}" for number in range(self.slices)]


def _piece(
    name: str, shape: tuple[int, int], rate: float, slot: Slot, start: int, first: str | None
) -> Entries:
    """Describe the tensors of a matrix, or of one slice of it. `first` is then the name of the first slice.

    `shape` is inputs, then outputs: the reverse of `nn.Linear`.
    """
    layer, stem, within, axis = slot
    tiles = (shape[0] // TILE, shape[1] // TILE, round(TILE * rate))
    place = Slot(layer, f"{stem}_trellis", within, axis)
    yield f"{name}.trellis", Expected(tiles, ("I16",), place, start=start)
    for side, scales in enumerate(("suh", "svh")):
        if side == axis:
            place, at, original = Slot(layer, f"{stem}_{scales}", within, 0), start, None
        else:
            place, at, original = Slot(layer, f"{stem}_{scales}", within), 0, first and f"{first}.{scales}"
        yield f"{name}.{scales}", Expected((shape[side],), ("F16",), place, start=at, copy_of=original)
    yield f"{name}.{CODEBOOK_MARKER}", Expected((), ("I32",), Slot(layer, CODEBOOK_MARKER))


def _fit(form: Format, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> Format:
    bits = config["quantization_config"].get("bits")
    usual = bits if bits in RATES else _BITS
    rates = {
        name: rate
        for name, tensor in tensors.items()
        if name.endswith(".trellis") and len(tensor.shape) == 3 and (rate := _rate(tensor.shape))
    }
    slices = _slices(config)
    experts = _Experts(slices, usual, {name: rate for name, rate in rates.items() if rate != usual})
    # The maker of the sliced checkpoints leaves the drafter as it was released.
    return replace(form, expert_tensors=experts, mxfp4_drafter=slices is not None)


def _rate(shape: tuple[int, ...]) -> float:
    """Of a trellis, or 0 if the kernels lack it."""
    return next((rate for rate in RATES if rate * TILE == shape[2]), 0)


def _slices(config: Mapping[str, Any]) -> int | None:
    if (slicing := config.get(_SLICING)) is None:
        return None
    count, width = (
        slicing.get("tp") if isinstance(slicing, Mapping) else None,
        config["moe_intermediate_size"],
    )
    if type(count) is not int or count < 1 or width % (count * SIZE_MULTIPLE):
        raise ConfigError(
            f"config.json has tp = {count!r} in {_SLICING}, "
            f"expected a number of slices that divides {width} into blocks of {SIZE_MULTIPLE}"
        )
    return count


def _explain(name: str, shape: tuple[int, ...], expected: Expected) -> str | None:
    if not name.endswith(".trellis") or len(shape) != 3:
        return None
    if problems := rate_problems([rate := shape[2] / TILE]):
        return problems[0]
    if shape[2] != expected.shape[2]:
        cause = "the matrix's first slice is not" if expected.start else "was not on disk when the load began"
        return f"it is K{rate:g}, and {cause}"
    return "it is transposed" if shape[:2] == expected.shape[1::-1] else None


FORMAT = Format(
    quant_method="exl3",
    fixed_settings={"codebook": CODEBOOK_MARKER, "weight_block_size": [128, 128]},
    expert_tensors=_Experts(),
    has_drafter=True,
    wo_a_is_fp8=True,
    explain=_explain,
    fit=_fit,
)


def rates_of(tensors: Entries) -> list[tuple[float, ...]]:
    """Of gate, up and down, for each expert that one layer loads."""
    rates = {
        expected.slot.within: _rate(expected.shape)
        for _, expected in tensors
        if expected.slot and expected.slot.field.endswith("_trellis")
    }
    return [(rates[expert, 0], rates[expert, 1], rates[expert,]) for expert in range(len(rates) // 3)]


def check(folder: Path) -> list[str]:
    return check_headers(FORMAT, folder)
