"""The CUDA program of the dense layers: its source, its kernels' needs, and their argument."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from sparkserve_mods.exl3.inventory import BLOCK, HALF_RATES
from sparkserve_mods.moe.supported import CODEBOOKS, RATES, TILE

# These mirror csrc/dense.cu.
THREADS = 256
MAX_PIECES = 4
_CHUNK = 4


@dataclass(frozen=True)
class DenseProgram:
    """One program serves every shape and rate of a codebook."""

    codebook: str

    @property
    def title(self) -> str:
        return "dense EXL3 kernels"

    def folders(self) -> tuple[Path, ...]:
        return (Path(__file__).parent / "csrc",)

    def source(self) -> str:
        rates = [rate for rate in RATES if self.codebook == "mul1" or rate not in HALF_RATES]
        cases = " ".join(f"CASE({round(rate * TILE)})" for rate in rates)
        return (
            f"#define CODEBOOK {CODEBOOKS.index(self.codebook)}\n"
            f"#define FOR_EACH_LENGTH(CASE) {cases}\n"
            '#include "dense.cu"\n'
        )

    def dynamic_shared_bytes(self) -> dict[str, int]:
        inputs, sums = 2 * _CHUNK * BLOCK + 16, 4 * BLOCK + 16
        return {"multiply_8": 8 * inputs, "multiply_32": 32 * inputs, "reconstruct": 32 * sums}

    def threads(self, name: str) -> int:
        return THREADS


class JobPiece(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("trellis", "suh", "svh")),
        *((name, ctypes.c_int) for name in ("blocks", "length", "column", "first", "last")),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("pieces", JobPiece * MAX_PIECES),
        *((name, ctypes.c_void_p) for name in ("x", "out", "partial_sums", "arrivals")),
        *((name, ctypes.c_int) for name in ("rows", "inputs", "outputs", "skip", "steps", "splits")),
    )
