"""Time MiniMax-M3's attention with each cache, on one rank's heads. Needs a CUDA GPU and vLLM.

    python benchmarks/kv_cache/speed.py [--context 131072]

fp8 runs vLLM's own Triton kernels. Its time leaves out the write to the cache, and the others' includes it.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from sparkserve_mods.packed_kv.formats import CACHE_TYPES, PAGE
from sparkserve_mods.packed_kv.kernels import kvarn, nvfp4
from sparkserve_mods.packed_kv.kernels.step import Step
from sparkserve_mods.packed_kv.layer import Layer, Shape

GPU, SIZE, FP8 = torch.device("cuda"), 128, torch.float8_e4m3fn
LAYERS = {
    "sparse": Shape("fp8", torch.bfloat16, 32, 2, SIZE, 16, 1),
    "dense": Shape("fp8", torch.bfloat16, 32, 2, SIZE),
    "drafter": Shape("fp8", torch.bfloat16, 32, 32, SIZE),
}
COPIES = {"sparse": 12, "dense": 4, "drafter": 1}
"""Of a layer's cache, used in turn so that none stays in the GPU's L2."""
STEPS = {
    "Decode": {("sparse", 1): 57, ("dense", 1): 3},
    "Decode with 3 drafts": {("sparse", 4): 57, ("dense", 4): 3, ("drafter", 4): 1, ("drafter", 1): 2},
    "Prefill of 1024": {("sparse", 1024): 57, ("dense", 1024): 3},
    "Prefill of 1024 with the drafter": {("sparse", 1024): 57, ("dense", 1024): 3, ("drafter", 1024): 1},
}
Launch = Callable[[], object]


def normal(*size: int) -> torch.Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device=GPU)


def one_request(pages: torch.Tensor, length: int, new: int) -> Step:
    positions = torch.arange(length - new, length, device=GPU)
    starts, lengths, seats = (
        torch.tensor(x, dtype=torch.int32, device=GPU) for x in ([0, new], [length], [0])
    )
    slots = pages[0, positions // PAGE].long() * PAGE + positions % PAGE
    return Step(starts, lengths, pages, slots, seats, new, new, length)


def packed(shape: Shape, step: Step) -> Launch:
    count, layer = step.pages.numel(), Layer(shape, SIZE**-0.5, 1, GPU)
    cache, index_cache = shape.pages(count, GPU), shape.index_pages(count, GPU)
    whole = one_request(step.pages, count * PAGE, count * PAGE)
    keys, values = normal(2, whole.tokens, shape.heads, SIZE)
    nvfp4.write(whole, index_cache, normal(whole.tokens, 1, SIZE))
    if layer.tails is None:
        nvfp4.write(whole, cache, keys, values)
    else:
        kvarn.write(whole, cache, layer.tails, keys, values, seal=True, keep=True)
    queries, outputs = normal(2, step.tokens, shape.query_heads, SIZE)
    keys, values, index_queries, index_keys = normal(4, step.tokens, shape.heads, SIZE)

    def launch() -> None:
        chosen = (
            layer.choose(step, index_cache, index_queries, index_keys[:, :1]) if shape.chosen_blocks else None
        )
        layer.attend(step, cache, queries, keys, values, outputs, chosen)

    return launch


def fp8_dense(shape: Shape, step: Step) -> Launch:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    keys, values = normal(step.pages.numel(), PAGE, shape.heads, 2 * SIZE).to(FP8).split(SIZE, -1)
    queries, outputs = normal(2, step.tokens, shape.query_heads, SIZE)
    one = torch.ones((), device=GPU)
    segments = 16  # This and the threshold are what vLLM's metadata builder passes.
    scratch = torch.empty(min(step.tokens, 8), shape.query_heads, segments, device=GPU)
    return partial(
        unified_attention,
        *(queries.to(FP8), keys, values, outputs, step.starts, step.tokens, step.lengths, step.max_length),
        softmax_scale=SIZE**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=step.pages,
        softcap=0,
        q_descale=one,
        k_descale=one.expand(1, shape.heads),
        v_descale=one.expand(1, shape.heads),
        seq_threshold_3D=128 // shape.heads,
        num_par_softmax_segments=segments,
        softmax_segm_output=scratch.new_empty((*scratch.shape, SIZE)),
        softmax_segm_max=scratch,
        softmax_segm_expsum=torch.empty_like(scratch),
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR,
    )


def fp8_sparse(shape: Shape, step: Step, hopper: bool = False) -> Launch:
    from vllm.models.minimax_m3.common.ops import index_topk, sparse_attn
    from vllm.models.minimax_m3.nvidia.ops import sparse_prefill

    count, heads, new, length = step.pages.numel(), shape.heads, step.tokens, step.max_length
    cache, index_cache = normal(count, heads, PAGE, 2 * SIZE).to(FP8), normal(count, PAGE, SIZE).to(FP8)
    queries, outputs = normal(2, new, shape.query_heads, SIZE)
    index = (normal(new, heads, SIZE).to(FP8), index_cache, step.pages)
    one, earlier = torch.ones((), device=GPU), step.lengths - new
    choice, result = (shape.chosen_blocks, 0, shape.local_blocks), (heads, SIZE**-0.5, outputs)

    def decode() -> None:
        chosen = index_topk.minimax_m3_index_decode(*index, step.lengths, length, *choice, heads, new, new)
        sparse_attn.minimax_m3_sparse_attn_decode(
            queries, cache, chosen, step.pages, step.lengths, *result, new, one, one
        )

    def prefill() -> None:
        batch = (step.starts, step.lengths, earlier, new)
        scores = index_topk.minimax_m3_index_score(*index, *batch, length, heads)
        chosen = index_topk.minimax_m3_index_topk(scores, step.starts, earlier, new, *choice)
        attend = (sparse_prefill if hopper else sparse_attn).minimax_m3_sparse_attn
        attend(queries, cache, chosen, step.pages, *batch, *result, one, one)

    return decode if new <= 8 else prefill


def captured(launches: list[Launch]) -> torch.cuda.CUDAGraph:
    for launch in launches:
        launch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for launch in launches:
            launch()
    return graph


def microseconds(graph: torch.cuda.CUDAGraph, budget_ms: float = 40) -> float:
    """The median of at least three replays, after one that warms up."""
    times: list[float] = []
    while len(times) < 4 or sum(times) < budget_ms:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return 1000 * statistics.median(times[1:])


def layer_time(cache_type: str, kind: str, new: int, context: int) -> float:
    """One layer's microseconds. KVarN's sealing counts by the share of steps that complete a tile."""
    shape, pages = replace(LAYERS[kind], cache_type=cache_type), torch.randperm(context // PAGE, device=GPU)

    def timed(make: Callable[[Shape, Step], Launch], length: int) -> float:
        step = one_request(pages.int()[None], length, new)
        launches = [make(shape, step) for _ in range(COPIES[kind])] * (4 if new < PAGE else 1)
        return microseconds(captured(launches)) / len(launches)

    middle = context - PAGE // 2
    if cache_type in CACHE_TYPES:
        sealing = min(new / PAGE, 1)
        return sealing * timed(packed, context) + (
            (1 - sealing) * timed(packed, middle) if sealing < 1 else 0
        )
    if kind != "sparse":
        return timed(fp8_dense, middle)
    return min(timed(partial(fp8_sparse, hopper=hopper), middle) for hopper in {False, new > 8})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=131072, help="tokens; a multiple of 128, from 4096")
    context, types = parser.parse_args().context, ("fp8", *CACHE_TYPES)
    if context < 4096 or context % PAGE:
        parser.error("--context must be a multiple of 128, from 4096")
    torch.manual_seed(0)
    cases = sorted({case for counts in STEPS.values() for case in counts})

    def row(name: str, times: list[float]) -> None:
        ratios = " | ".join(f"{time:,.1f} ({time / times[0]:.2f})" for time in times[1:])
        print(f"| {name} | {times[0]:,.1f} | {ratios} |", flush=True)

    print(f"{torch.cuda.get_device_name()}, {context:,} tokens of context, microseconds (and over fp8's)\n")
    print(f"| | {' | '.join(types)} |\n|---|--:|--:|--:|")
    times = {}
    for kind, new in cases:
        times[kind, new] = [layer_time(cache_type, kind, new, context) for cache_type in types]
        row(f"One {kind} layer, {new} new", times[kind, new])
    for name, counts in STEPS.items():
        row(name, [sum(times[case][i] * count for case, count in counts.items()) for i in range(len(types))])


if __name__ == "__main__":
    main()
