"""One forward pass's requests, and how a kernel finds its part of them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from sparkserve_mods.packed_kv import formats

PAGE = tl.constexpr(formats.PAGE)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass
class Step:
    """The kernels read every length on the device, so a graph can replay them on other requests."""

    starts: torch.Tensor
    """[requests + 1]: where each request's new tokens begin in the batch."""
    lengths: torch.Tensor
    """[requests]: the new tokens included."""
    pages: torch.Tensor
    """[requests, blocks]: the page of each block."""
    slots: torch.Tensor
    """[tokens]: `page * PAGE + offset`, or -1 for a token that must not be stored."""
    seats: torch.Tensor
    """[requests]: a number that a request keeps from step to step, and shares with no other."""
    tokens: int
    max_new_tokens: int
    max_length: int

    @property
    def requests(self) -> int:
        return len(self.lengths)


@cache
def processors(device: torch.device) -> int:
    """The GPU's multiprocessors. Triton's interpreter gets a few, so that it also splits its work."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


@cache
def overlap(device: torch.device) -> dict[str, Any]:
    """Launch arguments that let a kernel be set up while the one before it ends, from Hopper on."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Wait for the kernel before, and then let the next one start.

    So a kernel that follows one of ours may read ahead of this call whatever that one does not write.
    It may neither store nor return ahead of it.
    """
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def begin_writing(beside, OVERLAP: tl.constexpr):
    """A writer that follows the indexer needs nothing of it and runs `beside` it. It must wait at its end."""
    if OVERLAP:
        if beside == 0:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def find_request(starts, lengths, requests, program, SIZE: tl.constexpr, SPARE: tl.constexpr):
    """Map a program to a request, when each takes `SIZE` tokens and a request gets `SPARE` programs more.

    Returns the request, the program's rank in it, the request's start in the batch, and its numbers of new
    and of earlier tokens. A program whose rank lies past the new tokens has nothing to do.
    """
    request = 0
    for base in range(1, requests, 128):
        later = base + tl.arange(0, 128)
        first_programs = tl.load(starts + later, later < requests, 0) // SIZE + later * SPARE
        request += tl.sum(((later < requests) & (first_programs <= program)).to(tl.int32))
    start = tl.load(starts + request)
    new = tl.load(starts + request + 1) - start
    earlier = tl.maximum(tl.load(lengths + request) - new, 0)
    return request, program - start // SIZE - request * SPARE, start, new, earlier


@triton.jit
def at(page, offset, dtype: tl.constexpr):
    """A typed pointer, `offset` bytes into a page."""
    return (page + offset).to(tl.pointer_type(dtype))


@triton.jit
def halves(words):
    """Read each 32-bit word as two float16 values, along a new last axis."""
    if _INTERPRETED:
        return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    else:  # noqa: RET505 (Triton would compile on.) This is the same, in a form that costs no instruction.
        return tl.join(
            tl.inline_asm_elementwise("mov.b32 {$0, _}, $1;", "=h,r", [words], tl.float16, True, 1),
            tl.inline_asm_elementwise("mov.b32 {_, $0}, $1;", "=h,r", [words], tl.float16, True, 1),
        )
