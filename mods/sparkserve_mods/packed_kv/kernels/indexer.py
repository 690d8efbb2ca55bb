"""MiniMax-M3's choice of blocks, from index keys in nvfp4 pages."""

import torch
import triton
import triton.language as tl

from sparkserve_mods.packed_kv import formats
from sparkserve_mods.packed_kv.kernels import nvfp4
from sparkserve_mods.packed_kv.kernels.attention import Tiling
from sparkserve_mods.packed_kv.kernels.step import PAGE, Step, await_inputs, find_request, overlap, processors

_WIDTHS = tl.constexpr(4)
_NARROWEST = tl.constexpr(1024)
MAX_LENGTH = formats.PAGE * _NARROWEST.value << (_WIDTHS.value - 1)
"""The longest sequence. One program holds all of a token's scores."""
_LOWEST = tl.constexpr(-(2**31))

TILINGS = {"few rows": Tiling(16, 128, 4, 3, 4), "many rows": Tiling(128, 128, 4, 3, 4)}


@triton.jit(do_not_specialize=["requests", "width", "table_stride"])
def _score(
    queries,
    cache,
    scores,
    starts,
    lengths,
    pages,
    requests,
    width,
    query_stride,
    page_stride,
    table_stride,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    COUNT: tl.constexpr,
    M: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Score blocks by their best key. A token's own block needs no score, so nothing needs a mask."""
    TOKENS: tl.constexpr = M // HEADS
    request, rank, start, new, earlier = find_request(starts, lengths, requests, tl.program_id(0), TOKENS, 1)
    blocks = (earlier + tl.minimum(rank * TOKENS + TOKENS, new) - 1) // PAGE
    share = tl.cdiv(blocks, tl.num_programs(1))
    begin = tl.program_id(1) * share
    rows = tl.arange(0, M)
    real = (rank * TOKENS + rows // HEADS < new) & (rows < TOKENS * HEADS)
    tokens, heads = (start + rank * TOKENS + rows // HEADS).to(tl.int64), rows % HEADS
    given = tl.load(
        queries + (tokens * query_stride + heads * D)[:, None] + tl.arange(0, D), real[:, None], 0.0
    )
    query = nvfp4.to_key_order(given.to(tl.float16))
    await_inputs(OVERLAP)
    if (rank * TOKENS >= new) | (blocks < COUNT) | (begin >= blocks):
        return
    scores += (tokens * HEADS + heads) * width
    for block in range(begin, tl.minimum(begin + share, blocks)):
        page = cache + tl.load(pages + request * table_stride + block).to(tl.int64) * page_stride
        keys = nvfp4.read_keys(page, 0, PAGE, D)
        best = tl.max(tl.dot(keys, query.T), 0) if M < 64 else tl.max(tl.dot(query, keys.T), 1)
        tl.store(scores + block, best, real)


@triton.jit
def _best(scores, candidates, picks, wanted, WIDTH: tl.constexpr):
    """Put the `wanted` best blocks at the front of `picks`. Of two equal scores the earlier wins."""
    blocks = tl.arange(0, WIDTH)
    bits = tl.load(scores + blocks, blocks < candidates, 0.0).to(tl.int32, bitcast=True)
    # Integers in the floats' order, which a warp reduces in one instruction.
    ranks = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _LOWEST + 1)
    ranks = tl.where(blocks < candidates, ranks, _LOWEST)
    for place in range(wanted):
        block = tl.min(tl.where(ranks == tl.max(ranks), blocks, WIDTH))
        ranks = tl.where(blocks == block, _LOWEST, ranks)
        picks = tl.where(tl.arange(0, picks.shape[0]) == place, block, picks)
    return picks


@triton.jit(do_not_specialize=["requests", "width"])
def _pick(
    scores,
    chosen,
    starts,
    lengths,
    requests,
    width,
    COUNT: tl.constexpr,
    LOCAL: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    _, rank, _, new, earlier = find_request(starts, lengths, requests, tl.program_id(0), 1, 0)
    await_inputs(OVERLAP)
    if rank >= new:
        return
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    own, places = (earlier + rank) // PAGE, tl.arange(0, COUNT)
    picks = tl.where(places <= own, places + tl.maximum(own + 1 - COUNT, 0), -1)
    candidates = own + 1 - LOCAL
    for size in tl.static_range(_WIDTHS):
        fits = candidates <= _NARROWEST << size
        if fits & ((own >= COUNT) if size == 0 else (candidates > _NARROWEST << size >> 1)):
            picks = _best(scores + row * width, candidates, picks, COUNT - LOCAL, _NARROWEST << size)
    tl.store(chosen + row * COUNT + places, picks)


def choose(step: Step, cache: torch.Tensor, queries: torch.Tensor, chosen: torch.Tensor, local: int) -> None:
    """Fill `chosen`, [tokens, heads, count], with each token's blocks: its own last, and -1 for none."""
    (_, heads, size), count = queries.shape, chosen.shape[-1]
    tiling = TILINGS["few rows" if step.max_new_tokens * heads <= TILINGS["few rows"].rows else "many rows"]
    tokens, width = tiling.rows // heads, triton.cdiv(step.max_length, formats.PAGE)
    programs = step.tokens // tokens + step.requests
    busy = min(programs, step.requests * triton.cdiv(step.max_new_tokens, tokens))
    scores = queries.new_empty((step.tokens, heads, width), dtype=torch.float32)
    _score[programs, max(1, min(tiling.waves * processors(cache.device) // busy, width))](
        queries,
        cache,
        scores,
        step.starts,
        step.lengths,
        step.pages,
        step.requests,
        width,
        queries.stride(0),
        cache.stride(0),
        step.pages.stride(0),
        HEADS=heads,
        D=size,
        COUNT=count,
        M=tiling.rows,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlap(cache.device),
    )
    _pick[step.tokens, heads](
        scores,
        chosen,
        step.starts,
        step.lengths,
        step.requests,
        width,
        COUNT=count,
        LOCAL=local,
        **overlap(cache.device),
    )
