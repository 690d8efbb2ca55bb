"""The expert tensors of the hybrid checkpoint: the fields of GGUF's blocks, stacked over the experts."""

from pathlib import Path

from sparkserve_mods.deepseek_v4.audit import check_headers
from sparkserve_mods.deepseek_v4.dimensions import Dimensions
from sparkserve_mods.deepseek_v4.layout import Entries, Expected, Format, Slot

_BLOCK = 256


def _expert_tensors(prefix: str, layer: int, sizes: Dimensions) -> Entries:
    # The axes are expert, output row, block of inputs and byte. Ranks divide w13's rows and w2's blocks.
    w13 = (sizes.experts, 2 * sizes.expert_width, sizes.hidden // _BLOCK)
    w2 = (sizes.experts, sizes.hidden, sizes.expert_width // _BLOCK)
    for field, shape, dtype, axis in (
        ("w13_iq2xxs_d", w13, "F16", 1),
        ("w13_iq2xxs_qs", (*w13, 64), "U8", 1),
        ("w2_q2k_scales", (*w2, 16), "U8", 2),
        ("w2_q2k_qs", (*w2, 64), "U8", 2),
        ("w2_q2k_d", w2, "F16", 2),
        ("w2_q2k_dmin", w2, "F16", 2),
    ):
        yield f"{prefix}mlp.experts.{field}", Expected(shape, (dtype,), Slot(layer, field, split_axis=axis))


FORMAT = Format(
    quant_method="deepseek_v4_hybrid_iq2",
    fixed_settings={"weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    expert_tensors=_expert_tensors,
    # Its converter kept the `mtp.*` block but dropped that block's experts.
    has_drafter=False,
    wo_a_is_fp8=False,
)


def check(folder: Path) -> list[str]:
    return check_headers(FORMAT, folder)
