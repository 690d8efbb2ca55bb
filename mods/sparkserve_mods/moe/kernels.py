"""Runs a layer as five launches: begin, gate and up, activate, down, finish.

Launch shapes depend only on the number of rows and the device, so a CUDA graph can hold them.
"""

import ctypes
import math
from dataclasses import dataclass
from typing import Protocol

import torch

from sparkserve_mods.moe.packing import Packed
from sparkserve_mods.moe.program import (
    ALIGNMENT,
    MAX_SPLITS,
    STEP,
    STRIP,
    THREADS,
    TILE_ROWS,
    WARP,
    Matrices,
    Product,
    Program,
    Schedule,
    Stage,
)

DECODE_ROWS = 128
_PASS_SLOTS = 4096 * 6
_WARPS = THREADS // WARP
_OCTET = 8
_WAVES = 2
_MIN_SPLIT_STEPS = 4


class Module(Protocol):
    def resident_blocks(self, name: str) -> int: ...

    def launch(self, name: str, grid: tuple[int, int], threads: int, argument: ctypes.Structure) -> None: ...


class Kernels:
    """A loaded program and its scratch memory. Layers that share one must not run at the same time."""

    def __init__(self, program: Program, module: Module, max_rows: int, device: torch.device) -> None:
        self.program = program
        self.pass_rows = min(max_rows, _PASS_SLOTS // program.top_k)
        """Longer batches run in several passes."""
        self.device = device
        self._module = module

        slots = self.pass_rows * program.top_k
        decode_slots = min(self.pass_rows, DECODE_ROWS) * program.top_k
        if program.exl3:
            activation_halves = max(slots, 2 * decode_slots) * max(2 * program.hidden, program.width)
        else:
            activation_halves = max(self.pass_rows * program.hidden, slots * program.width)
        result_halves = max(slots, 2 * MAX_SPLITS * decode_slots) * max(2 * program.width, program.hidden)
        self._activations = torch.empty(activation_halves, dtype=torch.float16, device=device)
        self._results = torch.empty(result_halves, dtype=torch.float16, device=device)
        self._lists = [torch.empty(size, dtype=torch.int32, device=device) for size in (1, 4 * slots, slots)]
        self._schedule = Schedule(*(tensor.data_ptr() for tensor in self._lists))

    @property
    def scratch(self) -> list[torch.Tensor]:
        return [self._activations, self._results, *self._lists]

    def path(self, rows: int) -> str:
        """The key of `TILE_ROWS` that suits a batch."""
        if rows <= DECODE_ROWS:
            return "decode"
        rows_per_expert = rows * self.program.top_k / self.program.experts
        return "small" if rows_per_expert <= 0.75 * TILE_ROWS["small"] else "large"

    def run(
        self,
        packed: Packed,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        limit: float,
        out: torch.Tensor,
    ) -> None:
        """One pass over contiguous tensors that the caller has checked."""
        program, rows = self.program, x.shape[0]
        path, slots = self.path(rows), rows * program.top_k
        stages = "decode" if path == "decode" else "grouped"
        stage = Stage(
            schedule=self._schedule,
            x=x.data_ptr(),
            ids=ids.data_ptr(),
            weights=weights.data_ptr(),
            activations=self._activations.data_ptr(),
            results=self._results.data_ptr(),
            out=out.data_ptr(),
            rows=rows,
            id_words=ids.element_size() // 4,
            tile_rows=TILE_ROWS[path],
            limit=limit,
            **packed.rotation_scales,
        )
        input_octets = (slots if program.exl3 else rows) * program.hidden // _OCTET
        self._module.launch(f"{stages}_begin", (1 + math.ceil(input_octets / THREADS), 1), THREADS, stage)

        stage.splits = self._multiply(
            path, "gate_up", packed.gate_up, slots, 2 * program.width, program.hidden
        )

        threads = 2 * WARP if path == "decode" else THREADS
        blocks = math.ceil(slots * program.width // _OCTET / threads)
        self._module.launch(f"{stages}_activate", (blocks, 1), threads, stage)

        stage.splits = self._multiply(path, "down", packed.down, slots, program.hidden, program.width)

        blocks = rows * program.hidden // (_OCTET * WARP)
        self._module.launch(f"{stages}_finish", (blocks, 1), program.top_k * WARP, stage)

    def _multiply(
        self, path: str, projection: str, matrices: Matrices, slots: int, outputs: int, inputs: int
    ) -> int:
        """Launch one product, and return the number of partial sums that it leaves for each result."""
        name, blocks = f"{path}_{projection}", outputs // (STRIP * _WARPS)
        experts = min(slots, self.program.experts)
        splits = 1
        if path == "decode":
            splits = _splits(experts * blocks, inputs // STEP, self._module.resident_blocks(name))
        # The grid has room for the worst routing. Blocks without a tile return at once.
        grid = (blocks * splits, experts + (slots - experts) // TILE_ROWS[path])
        buffers = self._activations.data_ptr(), self._results.data_ptr()
        product = Product(matrices, self._schedule, *buffers, slots, splits.bit_length() - 1)
        self._module.launch(name, grid, THREADS, product)
        return splits


def _splits(blocks: int, steps: int, resident_blocks: int) -> int:
    """Into how many parts to cut the inputs, so that the blocks fill this GPU several times over."""
    splits = 1
    while blocks * splits < _WAVES * resident_blocks and splits < MAX_SPLITS:
        if steps % (2 * splits) or steps // (2 * splits) < _MIN_SPLIT_STEPS:
            break
        splits *= 2
    return splits


@dataclass(frozen=True)
class KernelLayer:
    kernels: Kernels
    packed: Packed

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
    ) -> torch.Tensor:
        program, rows = self.kernels.program, x.shape[0]
        self._require("x", x, (rows, program.hidden), torch.bfloat16)
        self._require("topk_ids", topk_ids, (rows, program.top_k), torch.int32, torch.int64)
        self._require("topk_weights", topk_weights, (rows, program.top_k), torch.float32)
        if not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
            x = x.clone(memory_format=torch.contiguous_format)
        ids, weights, out = topk_ids.contiguous(), topk_weights.contiguous(), x.new_empty(x.shape)
        bound = math.inf if limit is None else limit
        for start in range(0, rows, self.kernels.pass_rows):
            part = slice(start, start + self.kernels.pass_rows)
            self.kernels.run(self.packed, x[part], ids[part], weights[part], bound, out[part])
        return out

    def _require(self, name: str, tensor: torch.Tensor, shape: tuple[int, int], *dtypes: torch.dtype) -> None:
        if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != self.kernels.device:
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}; the MoE kernels need "
                f"{' or '.join(map(str, dtypes))} {list(shape)} on {self.kernels.device}"
            )
