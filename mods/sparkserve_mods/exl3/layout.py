"""The expert tensors of an EXL3 K2 checkpoint: four for each projection of each expert."""

from pathlib import Path

from sparkserve_mods.deepseek_v4.audit import check_headers
from sparkserve_mods.deepseek_v4.dimensions import Dimensions
from sparkserve_mods.deepseek_v4.layout import Entries, Expected, Format, Slot

CODEBOOK_MARKER = "mcg"

_TILE = 16
_BITS = 2


def _expert_tensors(prefix: str, layer: int, sizes: Dimensions) -> Entries:
    for expert in range(sizes.experts):
        name = f"{prefix}mlp.experts.{expert}."
        widening = (sizes.hidden, sizes.expert_width)
        yield from _projection(f"{name}gate_proj", widening, Slot(layer, "w13", (expert, 0), split_axis=1))
        yield from _projection(f"{name}up_proj", widening, Slot(layer, "w13", (expert, 1), split_axis=1))
        yield from _projection(f"{name}down_proj", widening[::-1], Slot(layer, "w2", (expert,), split_axis=0))


def _projection(name: str, shape: tuple[int, int], slot: Slot) -> Entries:
    """Describe the tensors of one projection. `shape` is inputs, then outputs: the reverse of `nn.Linear`."""
    layer, field, within, axis = slot
    tiles = (shape[0] // _TILE, shape[1] // _TILE, _TILE * _BITS)
    yield f"{name}.trellis", Expected(tiles, ("I16",), Slot(layer, f"{field}_trellis", within, axis))
    for side, scales in enumerate(("suh", "svh")):
        place = Slot(layer, f"{field}_{scales}", within, 0 if side == axis else None)
        yield f"{name}.{scales}", Expected((shape[side],), ("F16",), place)
    yield f"{name}.{CODEBOOK_MARKER}", Expected((), ("I32",), Slot(layer, CODEBOOK_MARKER))


def _explain(name: str, shape: tuple[int, ...], expected: Expected) -> str | None:
    if not name.endswith(".trellis") or len(shape) != 3:
        return None
    if shape[2] != expected.shape[2]:
        return f"it is K{shape[2] / _TILE:g}, and only uniform K2 checkpoints are supported"
    return "it is transposed" if shape[:2] == expected.shape[1::-1] else None


FORMAT = Format(
    quant_method="exl3",
    fixed_settings={"bits": _BITS, "codebook": CODEBOOK_MARKER},
    expert_tensors=_expert_tensors,
    has_drafter=True,
    wo_a_is_fp8=True,
    explain=_explain,
)


def check(folder: Path) -> list[str]:
    return check_headers(FORMAT, folder)
