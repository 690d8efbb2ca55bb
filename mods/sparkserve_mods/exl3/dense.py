"""Runs a dense layer whose weights are EXL3, wholly or in part.

Launch shapes depend only on the number of rows and the device, so a CUDA graph can hold them. Layers share
no memory, so they may run on several streams at once.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from sparkserve_mods.exl3.inventory import BLOCK
from sparkserve_mods.exl3.pieces import Matrix, Piece, joined_weight, width
from sparkserve_mods.exl3.program import MAX_PIECES, THREADS, DenseProgram, Job, JobPiece
from sparkserve_mods.moe.errors import SelfTestError
from sparkserve_mods.moe.kernels import Module, load_module
from sparkserve_mods.moe.reference import relative_error

DIRECT_ROWS = 256
"""Up to here the weights are decoded anew for every 32 rows. Longer batches write them out and read them
back, which moves eight times the bytes of K4. That suits a GB10's slow memory, not an H200's."""
TOLERANCE = 1e-2

_SCRATCH_WEIGHTS = 32 << 20
_MAX_SPLITS = 16
_MIN_SPLIT_STEPS = 2
_TESTED_ROWS = (1, 7, 41, DIRECT_ROWS + 1)


class Dense(Protocol):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """From `[rows, inputs]` to `[rows, outputs]`, in `x`'s dtype."""


@dataclass(frozen=True)
class ReferenceDense:
    """What a CPU serves with."""

    weight: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float() @ self.weight.T).to(x.dtype)


def prepare_dense(pieces: Sequence[Piece], device: torch.device) -> Dense:
    """Make a layer ready to run. Raises `KernelError`, or `SelfTestError` if the kernels are wrong here."""
    if device.type != "cuda":
        return ReferenceDense(joined_weight(pieces))
    layer = KernelDense(pieces, lambda codebook: load_module(DenseProgram(codebook), device))
    check_dense(layer)
    return layer


class _Launch:
    """Neighbouring matrices that one launch serves."""

    def __init__(self, matrices: Sequence[Matrix], column: int, module: Module) -> None:
        self.columns = slice(column, column + sum(map(width, matrices)))
        self._module = module
        self._blocks = sum(len(matrix.svh) for matrix in matrices) // BLOCK
        first = matrices[0]
        self._job = Job(inputs=len(first.inputs), skip=first.inputs.start, steps=len(first.suh) // BLOCK)
        offset = 0
        for index, matrix in enumerate(matrices):
            if not matrix.trellis.transpose(0, 1).is_contiguous():
                raise ValueError("the kernels read only matrices that come from Matrix.copied_to")
            addresses = (tensor.data_ptr() for tensor in (matrix.trellis, matrix.suh, matrix.svh))
            wanted, sizes = matrix.outputs, (len(matrix.svh) // BLOCK, matrix.trellis.shape[2])
            self._job.pieces[index] = JobPiece(
                *addresses, *sizes, offset - wanted.start, wanted.start, wanted.stop
            )
            offset += len(wanted)

    def multiply(self, x: torch.Tensor, out: torch.Tensor, arrivals: torch.Tensor) -> None:
        job, rows = self._job, len(x)
        tile_rows = 8 if rows <= 8 else 32
        name, tiles = f"multiply_{tile_rows}", math.ceil(rows / tile_rows)
        # Where the outputs alone would leave the GPU idle, several blocks of threads share the inputs.
        room = self._module.resident_blocks(name) // (self._blocks * tiles)
        job.splits = max(min(room, job.steps // _MIN_SPLIT_STEPS, _MAX_SPLITS), 1)
        if job.splits > 1:
            sums = x.new_empty((job.splits, rows, self._blocks * BLOCK), dtype=torch.float32)
            job.partial_sums, job.arrivals = sums.data_ptr(), arrivals.data_ptr()
        job.x, job.rows = x.data_ptr(), rows
        job.out, job.outputs = out.data_ptr() + self.columns.start * out.element_size(), out.shape[1]
        self._module.launch(name, (tiles * job.splits, self._blocks), THREADS, job)

    def reconstruct(self, like: torch.Tensor) -> torch.Tensor:
        """The weights `[inputs, outputs]`."""
        job = self._job
        weights = like.new_empty((job.inputs, self.columns.stop - self.columns.start))
        job.out, job.outputs = weights.data_ptr(), weights.shape[1]
        self._module.launch("reconstruct", (job.steps, self._blocks), THREADS, job)
        return weights


class KernelDense:
    def __init__(self, pieces: Sequence[Piece], module_for: Callable[[str], Module]) -> None:
        self.pieces = pieces
        matrices = [piece for piece in pieces if isinstance(piece, Matrix)]
        self.inputs, self.outputs = len(matrices[0].inputs), sum(map(width, pieces))
        self.device = matrices[0].suh.device
        self._direct = list(_launches(pieces, math.inf, module_for))
        bands = [
            band
            for piece in pieces
            for band in (piece.bands(_SCRATCH_WEIGHTS) if isinstance(piece, Matrix) else [piece])
        ]
        self._long = list(_launches(bands, _SCRATCH_WEIGHTS, module_for))
        self._plain = [
            (slice(column, column + len(piece)), piece)
            for column, piece in zip(_columns(pieces), pieces, strict=False)
            if not isinstance(piece, Matrix)
        ]
        # A sum is split only while all the blocks of threads fit the GPU at once.
        most = max(
            module_for(each.codebook).resident_blocks(f"multiply_{n}") for each in matrices for n in (8, 32)
        )
        self._arrivals = torch.zeros(most, dtype=torch.int32, device=self.device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[1:] != (self.inputs,) or x.dtype != torch.bfloat16 or x.device != self.device:
            raise ValueError(
                f"x is {x.dtype} {list(x.shape)} on {x.device}; the dense EXL3 kernels need "
                f"{torch.bfloat16} [rows, {self.inputs}] on {self.device}"
            )
        x, out = x.contiguous(), x.new_empty((len(x), self.outputs))
        if len(x) > DIRECT_ROWS:
            for launch in self._long:
                torch.mm(x, launch.reconstruct(x), out=out[:, launch.columns])
        elif len(x):
            for launch in self._direct:
                launch.multiply(x, out, self._arrivals)
        for columns, weight in self._plain:
            torch.mm(x, weight.T, out=out[:, columns])
        return out


def _columns(pieces: Sequence[Piece]) -> Iterator[int]:
    return itertools.accumulate(map(width, pieces), initial=0)


def _launches(
    pieces: Sequence[Piece], weights: float, module_for: Callable[[str], Module]
) -> Iterator[_Launch]:
    """Group the packed pieces, with at most this many weights in a group of several."""
    groups: list[tuple[int, list[Matrix]]] = []
    for column, piece in zip(_columns(pieces), pieces, strict=False):
        if not isinstance(piece, Matrix):
            continue
        if groups:
            start, group = groups[-1]
            alike = (group[0].codebook, group[0].inputs) == (piece.codebook, piece.inputs)
            fits = len(group) < MAX_PIECES and (column - start + width(piece)) * len(piece.suh) <= weights
            if alike and fits and start + sum(map(width, group)) == column:
                group.append(piece)
                continue
        groups.append((column, [piece]))
    return (_Launch(group, start, module_for(group[0].codebook)) for start, group in groups)


def check_dense(layer: KernelDense) -> None:
    """Compare each kernel with the reference, on the first and last outputs of each piece."""
    generator = torch.Generator(layer.device).manual_seed(0)
    shape = max(_TESTED_ROWS), layer.inputs
    x = torch.randn(shape, generator=generator, device=layer.device, dtype=torch.float32).bfloat16()
    columns: list[int] = []
    samples = []
    for column, piece in zip(_columns(layer.pieces), layer.pieces, strict=False):
        for end in (slice(BLOCK), slice(-BLOCK, None)) if isinstance(piece, Matrix) else ():
            columns += range(column, column + width(piece))[end]
            samples.append(piece.cut(end))
    expected = x.float() @ joined_weight(samples).T
    if not expected.isfinite().all():
        raise SelfTestError(
            "the dense EXL3 self-test cannot run: this layer's scales hold NaN or infinity. "
            "Verify the checkpoint's files with `sparkserve download`."
        )
    failures = []
    for rows in _TESTED_ROWS:
        found, wanted = layer.forward(x[:rows])[:, columns], expected[:rows]
        if not (found - wanted).norm() <= TOLERANCE * wanted.norm():
            failures.append(f"{relative_error(found, wanted):.2g} for {rows} rows")
    if failures:
        raise SelfTestError(
            "the dense EXL3 kernels disagree with the reference on this GPU, so its answers would be wrong. "
            f"Relative error: {', '.join(failures)}; allowed: {TOLERANCE}. "
            "Please open an issue with this message and the output of `sparkserve doctor`."
        )
