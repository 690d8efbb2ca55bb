"""vllm-gguf-plugin's operators on the hybrid layer. Its sorted slot lists are prepared outside the timing."""

import ctypes
import subprocess
from pathlib import Path

import torch
import triton
import triton.language as tl
from wheels import PeerUnavailable, unpacked
from workload import EXPERTS, HIDDEN, LIMIT, TOP_K, WIDTH, Batch, Call, Contender

from sparkserve_mods.moe.hybrid import HybridExperts

NAME = "vllm-gguf-plugin 0.0.5"
_IQ2_XXS, _Q2_K = 16, 10
_TILE = 4
_GROUP = 32
_MAX_PADDED_ROWS = 256
_BLOCK = 512
_EIGHT_BIT_TOLERANCE = 3e-2

# What its library needs from PyTorch 2.13 and does not find in 2.11.
_MISSING_SYMBOLS = """
#include <cstdint>
extern "C" {
int32_t torch_new_stable_ivalue(uint64_t** value) { *value = new uint64_t(); return 0; }
int32_t torch_delete_stable_ivalue(uint64_t* value) { delete value; return 0; }
const char* torch_exception_get_what() { return "unknown error"; }
const char* torch_exception_get_what_without_backtrace() { return "unknown error"; }
}
"""


def contenders(copies: list[HybridExperts], folder: Path, workspace: Path) -> list[Contender]:
    _load(unpacked("vllm_gguf_plugin", "0.0.5", folder, workspace), workspace)
    matrices = [
        (
            _blocks(e.w13_iq2xxs_d, e.w13_iq2xxs_qs),
            _blocks(e.w2_q2k_scales, e.w2_q2k_qs, e.w2_q2k_d, e.w2_q2k_dmin),
        )
        for e in copies
    ]
    # At 4096 rows the first two take ten times as long as the third.
    few, loose = range(1, 513), _EIGHT_BIT_TOLERANCE
    return [
        Contender(
            "vector + vector", lambda i, batch: _fused(*matrices[i], batch, False), few, tolerance=loose
        ),
        Contender("vector + tile", lambda i, batch: _fused(*matrices[i], batch, True), few, tolerance=loose),
        Contender("dequantize, then cuBLAS", lambda i, batch: _dense(*matrices[i], batch), range(512, 4097)),
    ]


def _load(package: Path, workspace: Path) -> None:
    try:
        if not hasattr(
            ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")), "torch_new_stable_ivalue"
        ):
            library = str(workspace / "missing_symbols.so")
            command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=_MISSING_SYMBOLS, text=True, check=True)
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        torch.ops.load_library(package / "_C_gguf.abi3.so")
    except (OSError, subprocess.CalledProcessError) as error:
        raise PeerUnavailable(f"its library does not load: {error}") from error


def _blocks(*fields: torch.Tensor) -> torch.Tensor:
    """Whole GGUF blocks, `[experts, outputs, bytes]`."""
    parts = [field[..., None].view(torch.uint8) if field.is_floating_point() else field for field in fields]
    return torch.cat(parts, -1).flatten(-2)


def _padded_runs(ids: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Each slot's place, when slots are sorted by expert and an expert's run has its length in `lengths`."""
    sorted_ids, order = ids.long().flatten().sort()
    counts = sorted_ids.bincount(minlength=EXPERTS)
    shifts = (lengths - counts).cumsum(0) - (lengths - counts)
    return torch.empty_like(order).scatter_(
        0, order, torch.arange(len(order), device="cuda") + shifts[sorted_ids]
    )


def _fused(gate_up: torch.Tensor, down: torch.Tensor, batch: Batch, tiled_down: bool) -> Call:
    ops, rows, slots = torch.ops._C_gguf, len(batch.x), batch.ids.numel()
    numbers = torch.arange(slots, device="cuda")
    tiles = (batch.ids.flatten().bincount(minlength=EXPERTS) + _TILE - 1) // _TILE
    sorted_slots = numbers.new_full((_TILE * int(tiles.sum()),), slots)
    sorted_slots[_padded_runs(batch.ids, _TILE * tiles)] = numbers
    lists = (
        sorted_slots.int(),
        torch.repeat_interleave(tiles).int(),
        batch.ids.new_tensor([len(sorted_slots)]),
    )

    def call() -> torch.Tensor:
        hidden = _activate(ops.ggml_moe_a8_vec(batch.x, gate_up, batch.ids, TOP_K, _IQ2_XXS, 2 * WIDTH, rows))
        if tiled_down:
            return _combine(ops.ggml_moe_a8(hidden, down, *lists, _Q2_K, HIDDEN, 1, slots), numbers, batch)
        return _combine(ops.ggml_moe_a8_vec(hidden, down, batch.ids, 1, _Q2_K, HIDDEN, slots), numbers, batch)

    return call


def _dense(gate_up: torch.Tensor, down: torch.Tensor, batch: Batch) -> Call:
    """32 experts at a time: one batched product over padded rows, or one each if padding would dominate."""
    counts = batch.ids.flatten().bincount(minlength=EXPERTS).view(-1, _GROUP)
    longest = counts.amax(1, keepdim=True)
    lengths = torch.where(longest <= _MAX_PADDED_ROWS, longest, counts)
    places, groups = _padded_runs(batch.ids, lengths.flatten()), lengths.tolist()
    tokens = places.new_zeros(int(lengths.sum()))
    tokens[places] = torch.arange(len(places), device="cuda") // TOP_K

    def multiply(inputs: torch.Tensor, blocks: torch.Tensor, kind: int) -> torch.Tensor:
        outputs, size = blocks.shape[1], inputs.shape[1]
        result = inputs.new_empty(len(inputs), outputs)
        spans = [sum(group) for group in groups]
        for group, part, a, c in zip(
            groups, blocks.split(_GROUP), inputs.split(spans), result.split(spans), strict=True
        ):
            dense = torch.ops._C_gguf.ggml_dequantize(
                part.flatten(0, 1), kind, _GROUP * outputs, size, inputs.dtype
            )
            b = dense.view(_GROUP, outputs, size).mT
            if len(set(group)) == 1:
                torch.bmm(a.view(_GROUP, -1, size), b, out=c.view(_GROUP, -1, outputs))
                continue
            for expert_a, expert_b, expert_c in zip(a.split(group), b, c.split(group), strict=True):
                torch.mm(expert_a, expert_b, out=expert_c)
        return result

    def call() -> torch.Tensor:
        hidden = _activate(multiply(batch.x[tokens], gate_up, _IQ2_XXS))
        return _combine(multiply(hidden, down, _Q2_K), places, batch)

    return call


def _activate(gate_up: torch.Tensor) -> torch.Tensor:
    hidden = gate_up.new_empty(len(gate_up), WIDTH)
    _swiglu[(len(hidden), WIDTH // _BLOCK)](gate_up, hidden, LIMIT, WIDTH, _BLOCK)
    return hidden


def _combine(results: torch.Tensor, places: torch.Tensor, batch: Batch) -> torch.Tensor:
    out = torch.empty_like(batch.x)
    _weighted_sum[(len(out), HIDDEN // _BLOCK)](results, places, batch.weights, out, TOP_K, HIDDEN, _BLOCK)
    return out


@triton.jit
def _swiglu(gate_up, hidden, limit, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.minimum(tl.load(gate_up + 2 * row * SIZE + columns).to(tl.float32), limit)
    up = tl.clamp(tl.load(gate_up + (2 * row + 1) * SIZE + columns).to(tl.float32), -limit, limit)
    tl.store(hidden + row * SIZE + columns, gate * tl.sigmoid(gate) * up)


@triton.jit
def _weighted_sum(
    results,
    places,
    weights,
    out,
    CHOICES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        slot = row * CHOICES + choice
        total += tl.load(weights + slot) * tl.load(results + tl.load(places + slot) * SIZE + columns).to(
            tl.float32
        )
    tl.store(out + row * SIZE + columns, total)
