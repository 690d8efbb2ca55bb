"""The CUDA program for one format and layer shape: its source, its kernels' needs, and their arguments."""

import ctypes
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sparkserve_mods.moe import supported
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.exl3 import Exl3Experts, MixedExl3Experts
from sparkserve_mods.moe.hybrid import IQ2_XXS_GRID
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts
from sparkserve_mods.moe.reference import Experts, is_gated

SOURCES = Path(__file__).parent / "csrc"

# These five mirror csrc/.
WARP = 32
THREADS = 256
STRIP = 32
STEP = 128
GROUP = 8

TILE_ROWS = {"decode": 8, "small": 32, "large": 128}
"""The three paths, and how many rows of one expert each multiplies per decoding of its weights."""

ALIGNMENT = 16
MAX_SPLITS = 4
MAX_EXPERTS = supported.MAX_EXPERTS
MAX_TOP_K = supported.MAX_TOP_K
_IQ2_XXS_TABLE_BYTES = 32768
_FINE_SIZES_FROM = 64


class CudaProgram(Protocol):
    """What compiler.py and driver.py need of any kernels. Each is `extern "C"` and takes one structure."""

    @property
    def title(self) -> str:
        """For messages, in the plural: "MoE kernels"."""

    def source(self) -> str:
        """A translation unit, to be compiled with `folders` and `SOURCES` on the include path."""

    def folders(self) -> tuple[Path, ...]:
        """Where its own `*.cu` and `*.cuh` files are. None of them may have the name of one in `SOURCES`."""

    def dynamic_shared_bytes(self) -> dict[str, int]:
        """Every kernel's name, with the shared memory that its launch must ask for."""

    def threads(self, name: str) -> int:
        """The size of this kernel's blocks, for counting how many a GPU holds at once."""


@dataclass(frozen=True)
class Program:
    """With neither `exl3` nor `mxfp4` the format is the hybrid. The last three fields are EXL3's."""

    exl3: bool
    experts: int
    hidden: int
    width: int
    top_k: int
    mxfp4: bool = False
    codebook: str = "mcg"
    rates: tuple[float, ...] = (2,)
    gated: bool = True

    def __post_init__(self) -> None:
        if problems := supported.count_problems(self.experts, self.top_k):
            raise KernelError(problems[0])

    @classmethod
    def of(cls, experts: Experts, top_k: int) -> "Program":
        """The program that serves these experts, and all others with their shape and set of rates."""
        shape = experts.count, experts.hidden, experts.width, top_k
        if not isinstance(experts, MixedExl3Experts):
            return cls(isinstance(experts, Exl3Experts), *shape, mxfp4=isinstance(experts, Mxfp4Experts))
        rates = tuple(sorted({rate for row in experts.rates for rate in row}))
        return cls(True, *shape, codebook=experts.codebook, rates=rates, gated=is_gated(experts))

    @property
    def title(self) -> str:
        return "MoE kernels"

    @property
    def hybrid(self) -> bool:
        return not (self.exl3 or self.mxfp4)

    def folders(self) -> tuple[Path, ...]:
        return ()

    def threads(self, name: str) -> int:
        if name == "decode_activate":
            return 2 * WARP
        if name == "decode_finish":
            return math.ceil(self.top_k / 2) * WARP
        if name in ("decode_gate_up", "decode_down") and not self.hybrid:
            return 4 * WARP
        return THREADS

    def source(self) -> str:
        """A translation unit, to be compiled with `SOURCES` on the include path."""
        definitions = {
            "EXL3": int(self.exl3),
            "MXFP4": int(self.mxfp4),
            "CODEBOOK": supported.CODEBOOKS.index(self.codebook),
            "DOUBLES": int(self.exl3 and self.codebook != "mul1"),
            "QUARTER_WORDS": ",".join(str(int(2 * rate)) for rate in self.rates),
            "MAX_QUARTER_WORDS": int(2 * max(self.rates)),
            "GATED": int(self.gated),
            "EXPERTS": self.experts,
            "HIDDEN": self.hidden,
            "WIDTH": self.width,
            "TOP_K": self.top_k,
            "DECODE_THREADS": self.threads("decode_down"),
            "SMALL_SIZES": ",".join(map(str, self._tile_sizes("small"))),
            "LARGE_SIZES": ",".join(map(str, self._tile_sizes("large"))),
            "BUFFERS": self._buffers,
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
            buffers = 0 if path == "decode" else self._buffers * rows * STEP * 2
            sizes[f"{path}_gate_up"] = buffers + (_IQ2_XXS_TABLE_BYTES if self.hybrid else 0)
            sizes[f"{path}_down"] = buffers
        return sizes

    @property
    def _buffers(self) -> int:
        """For prefill's activations. Beside the hybrid's table, a GB10 has no room for a third."""
        return 2 if self.hybrid else 3

    def _tile_sizes(self, path: str) -> list[int]:
        """The numbers of rows for which prefill has a loop. Each is compiled once for each rate."""
        most, unit = TILE_ROWS[path], 2 * GROUP if len(self.rates) <= 4 else 4 * GROUP
        sizes = set(range(unit, most + 1, unit))
        if len(self.rates) <= 2:
            sizes.update(range(_FINE_SIZES_FROM, most, GROUP))
        return sorted(sizes)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


# The kernels' arguments, field for field as in csrc/.


class Schedule(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "tiles order jobs_claimed ids places"),
        *_fields(ctypes.c_int, "id_words tile_room unsorted"),
    )


class Matrices(ctypes.Structure):
    _fields_ = _fields(ctypes.c_void_p, "codes d dmin scales")


class Product(ctypes.Structure):
    _fields_ = (
        ("matrices", Matrices),
        ("schedule", Schedule),
        *_fields(ctypes.c_void_p, "activations results"),
        ("slots", ctypes.c_int),
        ("cuts", ctypes.c_int * (MAX_SPLITS + 1)),
    )


class Stage(ctypes.Structure):
    _fields_ = (
        ("schedule", Schedule),
        *_fields(ctypes.c_void_p, "x weights activations results out"),
        *_fields(ctypes.c_void_p, "w13_suh w13_svh w2_suh w2_svh w13_bias w2_bias"),
        *_fields(ctypes.c_int, "rows float16 tile_rows splits"),
        ("gain", ctypes.c_float),
        ("curve", ctypes.c_int),
        *_fields(ctypes.c_float, "limit alpha beta"),
    )
