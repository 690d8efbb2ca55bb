"""Runs a layer as five launches: begin, gate and up, activate, down, finish.

Launch shapes depend only on the number of rows and the device, so a CUDA graph can hold them.
"""

import ctypes
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import torch

from sparkserve_mods.moe.activation import SILU, Activation
from sparkserve_mods.moe.packing import Packed
from sparkserve_mods.moe.program import (
    ALIGNMENT,
    MAX_SPLITS,
    STEP,
    STRIP,
    THREADS,
    TILE_ROWS,
    WARP,
    CudaProgram,
    Product,
    Program,
    Schedule,
    Stage,
)

DECODE_ROWS = 128
_PASS_SLOTS = 4096 * 6
_TILE_BYTES = 16
_READ_AHEAD_BYTES = 4 * STEP
_OCTET = 8
_WAVES = 2
_MIN_SPLIT_STEPS = 4


class Module(Protocol):
    def resident_blocks(self, name: str) -> int: ...

    def launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        argument: ctypes.Structure,
        *,
        early: bool = False,
    ) -> None: ...


@cache
def load_module(program: CudaProgram, device: torch.device) -> Module:
    """Load a program onto the GPU, once for all its layers."""
    from sparkserve_mods.moe.driver import CudaModule  # a CPU-only PyTorch has no CUDA bindings

    return CudaModule(program, device)


class Kernels:
    """A loaded program and its scratch memory. Layers that share either must not run at the same time."""

    def __init__(
        self,
        program: Program,
        module: Module,
        max_rows: int,
        device: torch.device,
        others: Sequence["Kernels"] = (),
    ) -> None:
        """Scratch memory is borrowed from `others` where theirs is large enough."""
        self.program = program
        self.pass_rows = min(max_rows, _PASS_SLOTS // program.top_k)
        """Longer batches run in several passes."""
        self.device = device
        self._module = module
        self._inner = 2 if program.gated else 1

        slots = self.pass_rows * program.top_k
        decode_slots = min(self.pass_rows, DECODE_ROWS) * program.top_k
        if program.exl3:
            activation_halves = max(slots, 2 * decode_slots) * max(
                self._inner * program.hidden, program.width
            )
        else:
            activation_halves = max(self.pass_rows * program.hidden, slots * program.width)
        result_halves = max(slots, 2 * MAX_SPLITS * decode_slots) * max(
            self._inner * program.width, program.hidden
        )
        tiles = {rows: self._tiles(slots, rows) for rows in TILE_ROWS.values()}
        listed = max(rows * count for rows, count in tiles.items())
        sizes = (
            2 * activation_halves + _READ_AHEAD_BYTES,
            2 * result_halves,
            _TILE_BYTES * max(tiles.values()),
            4 * listed,
            4 * 2,  # the jobs that each product has claimed
        )

        self._scratch: list[torch.Tensor] = []
        for index, size in enumerate(sizes):
            fitting = [other.scratch[index] for other in others if other.scratch[index].nbytes >= size]
            self._scratch.append(
                fitting[0] if fitting else torch.empty(size, dtype=torch.uint8, device=device)
            )
        self._activations, self._results, *self._lists = (tensor.data_ptr() for tensor in self._scratch)

    @property
    def scratch(self) -> list[torch.Tensor]:
        return self._scratch

    def path(self, rows: int) -> str:
        """The key of `TILE_ROWS` that suits a batch."""
        rows_per_expert = rows * self.program.top_k / self.program.experts
        if rows <= TILE_ROWS["decode"] or (
            rows <= DECODE_ROWS and rows_per_expert <= 0.75 * TILE_ROWS["decode"]
        ):
            return "decode"
        return "small" if rows_per_expert <= 0.75 * TILE_ROWS["small"] else "large"

    def run(
        self,
        packed: Packed,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        limit: float | None,
        out: torch.Tensor,
        activation: Activation = SILU,
    ) -> None:
        """One pass over contiguous tensors that the caller has checked."""
        program, rows = self.program, x.shape[0]
        path, slots = self.path(rows), rows * program.top_k
        stages = "decode" if path == "decode" else "grouped"
        schedule = Schedule(
            *self._lists,
            ids=ids.data_ptr(),
            places=None if packed.places is None else packed.places.data_ptr(),
            id_words=ids.element_size() // 4,
            tile_room=slots if rows == 1 else self._tiles(slots, TILE_ROWS[path]),
            unsorted=rows == 1,
        )
        stage = Stage(
            schedule=schedule,
            x=x.data_ptr(),
            weights=weights.data_ptr(),
            activations=self._activations,
            results=self._results,
            out=out.data_ptr(),
            rows=rows,
            float16=x.dtype == torch.float16,
            tile_rows=TILE_ROWS[path],
            **activation.formula(limit)._asdict(),
            **packed.rotation_scales,
        )
        input_octets = (slots if program.exl3 else rows) * program.hidden // _OCTET
        self._launch(f"{stages}_begin", 1 + math.ceil(input_octets / THREADS), stage)

        inner = (self._inner, program.width) if program.exl3 else (1, 2 * program.width)
        product = Product(packed.gate_up, schedule, self._activations, self._results, slots)
        stage.splits = self._multiply(f"{path}_gate_up", product, *inner, program.hidden)
        stage.gain = packed.gains[0]
        name = f"{stages}_activate"
        self._launch(name, math.ceil(slots * program.width // _OCTET / program.threads(name)), stage)

        product.matrices = packed.down
        stage.splits = self._multiply(f"{path}_down", product, 1, program.hidden, program.width)
        stage.gain = packed.gains[1]
        block_octets = WARP // 2 if path == "decode" else THREADS
        self._launch(f"{stages}_finish", math.ceil(rows * program.hidden // _OCTET / block_octets), stage)

    def _tiles(self, slots: int, tile_rows: int) -> int:
        """How many the worst routing needs."""
        experts = min(slots, self.program.experts)
        return experts + (slots - experts) // tile_rows

    def _multiply(self, name: str, product: Product, matrices: int, outputs: int, inputs: int) -> int:
        """Launch one product, and return the number of partial sums that it leaves for each result."""
        blocks = matrices * math.ceil(outputs / (STRIP * self.program.threads(name) // WARP))
        tiles, resident_blocks = product.schedule.tile_room, self._module.resident_blocks(name)
        if not name.startswith("decode"):
            self._launch(name, min(blocks * tiles, resident_blocks), product)
            return 1
        steps = inputs // STEP
        splits = _splits(min(product.slots, self.program.experts) * blocks, steps, resident_blocks)
        product.cuts[: splits + 1] = [2 * (part * steps // splits) for part in range(splits + 1)]
        # Blocks without a tile return at once.
        self._launch(name, blocks * splits, product, tiles)
        return splits

    def _launch(self, name: str, blocks: int, argument: ctypes.Structure, height: int = 1) -> None:
        self._module.launch(
            name, (blocks, height), self.program.threads(name), argument, **self._launch_options
        )

    @cached_property
    def _launch_options(self) -> dict[str, bool]:
        """A module need not know of early launches: the kernels are right without them."""
        return {"early": True} if "early" in inspect.signature(self._module.launch).parameters else {}


def _splits(blocks: int, steps: int, resident_blocks: int) -> int:
    """Into how many parts to cut the inputs, so that the blocks fill this GPU several times over."""
    splits = 1
    while blocks * splits < _WAVES * resident_blocks and splits < MAX_SPLITS:
        if steps // (2 * splits) < _MIN_SPLIT_STEPS:
            break
        splits *= 2
    return splits


@dataclass(frozen=True)
class KernelLayer:
    kernels: Kernels
    packed: Packed
    activation: Activation = SILU

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, limit: float | None
    ) -> torch.Tensor:
        program, rows = self.kernels.program, x.shape[0]
        self._require("x", x, (rows, program.hidden), torch.bfloat16, torch.float16)
        self._require("topk_ids", topk_ids, (rows, program.top_k), torch.int32, torch.int64)
        self._require("topk_weights", topk_weights, (rows, program.top_k), torch.float32)
        if not x.is_contiguous() or x.data_ptr() % ALIGNMENT:
            x = x.clone(memory_format=torch.contiguous_format)
        ids, weights, out = topk_ids.contiguous(), topk_weights.contiguous(), x.new_empty(x.shape)
        for start in range(0, rows, self.kernels.pass_rows):
            part = slice(start, start + self.kernels.pass_rows)
            self.kernels.run(
                self.packed, x[part], ids[part], weights[part], limit, out[part], self.activation
            )
        return out

    def _require(self, name: str, tensor: torch.Tensor, shape: tuple[int, int], *dtypes: torch.dtype) -> None:
        if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != self.kernels.device:
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}; the MoE kernels need "
                f"{' or '.join(map(str, dtypes))} {list(shape)} on {self.kernels.device}"
            )
