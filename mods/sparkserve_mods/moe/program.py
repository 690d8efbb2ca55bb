"""The CUDA program for one format and layer shape: its source, its kernels' needs, and their arguments."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.exl3 import Exl3Experts
from sparkserve_mods.moe.hybrid import IQ2_XXS_GRID
from sparkserve_mods.moe.reference import Experts

SOURCES = Path(__file__).parent / "csrc"

# These four mirror csrc/layout.cuh.
WARP = 32
THREADS = 256
STRIP = 32
STEP = 128

TILE_ROWS = {"decode": 8, "small": 32, "large": 128}
"""The three paths, and how many rows of one expert each multiplies per decoding of its weights."""

ALIGNMENT = 16
MAX_SPLITS = 4
MAX_EXPERTS = 4096
MAX_TOP_K = 16
_IQ2_XXS_TABLE_BYTES = 32768


@dataclass(frozen=True)
class Program:
    exl3: bool
    experts: int
    hidden: int
    width: int
    top_k: int

    def __post_init__(self) -> None:
        if not (1 <= self.experts <= MAX_EXPERTS and 1 <= self.top_k <= MAX_TOP_K):
            raise KernelError(
                f"the layer has {self.experts} experts and picks {self.top_k}; "
                f"the kernels take 1 to {MAX_EXPERTS} experts and pick 1 to {MAX_TOP_K}"
            )

    @classmethod
    def of(cls, experts: Experts, top_k: int) -> "Program":
        return cls(isinstance(experts, Exl3Experts), experts.count, experts.hidden, experts.width, top_k)

    def source(self) -> str:
        """A translation unit, to be compiled with `SOURCES` on the include path."""
        definitions = {
            "EXL3": int(self.exl3),
            "EXPERTS": self.experts,
            "HIDDEN": self.hidden,
            "WIDTH": self.width,
            "TOP_K": self.top_k,
            "SMALL_TILE": TILE_ROWS["small"],
            "LARGE_TILE": TILE_ROWS["large"],
            "MAX_SPLITS": MAX_SPLITS,
            "IQ2_XXS_GRID": ",".join(map(str, IQ2_XXS_GRID)),
        }
        lines = [f"#define {name} {value}" for name, value in definitions.items()]
        return "\n".join([*lines, '#include "kernels.cu"', ""])

    def dynamic_shared_bytes(self) -> dict[str, int]:
        """Every kernel's name, with the shared memory that its launch must ask for."""
        sizes = {
            f"{path}_{stage}": 0
            for path in ("decode", "grouped")
            for stage in ("begin", "activate", "finish")
        }
        for path, rows in TILE_ROWS.items():
            buffers = 0 if path == "decode" else 2 * rows * STEP * 2
            sizes[f"{path}_gate_up"] = buffers + (0 if self.exl3 else _IQ2_XXS_TABLE_BYTES)
            sizes[f"{path}_down"] = buffers
        return sizes


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


# The kernels' arguments, field for field as in csrc/.


class Schedule(ctypes.Structure):
    _fields_ = _fields(ctypes.c_void_p, "tile_count tiles order")


class Matrices(ctypes.Structure):
    _fields_ = _fields(ctypes.c_void_p, "codes d dmin scales")


class Product(ctypes.Structure):
    _fields_ = (
        ("matrices", Matrices),
        ("schedule", Schedule),
        *_fields(ctypes.c_void_p, "activations results"),
        *_fields(ctypes.c_int, "slots split_bits"),
    )


class Stage(ctypes.Structure):
    _fields_ = (
        ("schedule", Schedule),
        *_fields(ctypes.c_void_p, "x ids weights activations results out w13_suh w13_svh w2_suh w2_svh"),
        *_fields(ctypes.c_int, "rows id_words tile_rows splits"),
        ("limit", ctypes.c_float),
    )
