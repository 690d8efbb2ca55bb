"""Times each product that `sparkserve_mods.lean` packs, for 1 to 36 rows on 48 SMs."""

import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.moe import fewer_sms
from benchmarks.step.results import Product, read_microseconds
from sparkserve_mods.lean.product import PackedMatrix, prepare

SHAPES = {
    "wq_b": ((4, 6), 1, 32768, 1024),
    "wo_a": ((4, 6), 8, 8192, 4096),
    "wo_b": ((4, 6), 1, 4096, 8192),
    "head": ((4, 8), 1, 129280, 4096),
    "compressor, ratio 4": ((8,), 1, 2048, 4096),
    "compressor, ratio 128": ((8,), 1, 1024, 4096),
    "drafter's wq_a and wkv; its context's wkv": ((4,), 1, 1536, 4096),
    "drafter's shared gate and up": ((4,), 1, 4096, 4096),
    "drafter's shared down": ((4,), 1, 4096, 2048),
    "drafter's main_proj": ((4,), 1, 4096, 12288),
}
"""Bits, parts, outputs and inputs."""
ROWS = range(1, 37)
_PAST_THE_CACHE = 128 << 20
_REPLAYS = 5


def time_products() -> Iterator[Product]:
    for name, (widths, parts, outputs, inputs) in SHAPES.items():
        weight = torch.randn(outputs, inputs, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(ROWS[-1], parts, inputs, device="cuda", dtype=torch.bfloat16)
        for bits in widths:
            packed = prepare(weight.__getitem__, weight.shape, bits, parts=parts)
            copies = [
                replace(packed, codes=packed.codes.clone(), grids=packed.grids.clone())
                for _ in range(1 + _PAST_THE_CACHE // packed.nbytes)
            ]
            times = {str(rows): microseconds(copies, x[:rows], fewer_sms.stream()) for rows in ROWS}
            yield Product(name, bits, read_microseconds(packed.nbytes), times)


def microseconds(copies: list[PackedMatrix], x: torch.Tensor, stream: torch.cuda.Stream) -> float:
    """The median time of one product, with its rotation, in a graph that goes through all the copies."""
    graph, times = torch.cuda.CUDAGraph(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for packed in copies:
            packed.multiply(x)
        graph.capture_end()
        for _ in range(_REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(1e3 * start.elapsed_time(end) / len(copies))
    return statistics.median(times)
