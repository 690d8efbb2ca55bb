"""The CUDA program for one number of bits: its source, its kernels and their argument."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from sparkserve_mods.lean.rounding import GROUPS, SIGNS

WARPS, THREADS = 8, 256
PRODUCT_ROWS = (8, 16, 32, 48)
"""There is a kernel for up to each of these."""
TILE_ROWS = PRODUCT_ROWS[-1]


@dataclass(frozen=True)
class DenseProgram:
    bits: int

    @property
    def title(self) -> str:
        return f"{self.bits}-bit dense kernels"

    def folders(self) -> tuple[Path, ...]:
        return (Path(__file__).parent / "csrc",)

    def threads(self, name: str) -> int:
        return THREADS

    def source(self) -> str:
        definitions = {
            "BITS": self.bits,
            "GRID_WEIGHTS": GROUPS[self.bits],
            "WARPS": WARPS,
            "TILE_ROWS": TILE_ROWS,
            "SIGNS_LOW": f"{SIGNS & (1 << 64) - 1}ull",
            "SIGNS_HIGH": f"{SIGNS >> 64}ull",
        }
        lines = [f"#define {name} {value}" for name, value in definitions.items()]
        return "\n".join([*lines, '#include "dense.cu"', ""])

    def dynamic_shared_bytes(self) -> dict[str, int]:
        return dict.fromkeys(["dense_rotate", *(f"dense_product_{rows}" for rows in PRODUCT_ROWS)], 0)


class Arguments(ctypes.Structure):
    """Field for field as in csrc/dense.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "grids", "row_scales", "x", "activations", "out")),
        *((name, ctypes.c_longlong) for name in ("row_stride", "part_stride")),
        *((name, ctypes.c_int) for name in ("rows", "parts", "steps", "strips", "split_bits", "float32_out")),
    )
