"""Attention over packed pages: all of a request's blocks, or those that an indexer chose for each token."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sparkserve_mods.packed_kv import formats
from sparkserve_mods.packed_kv.kernels import kvarn, nvfp4
from sparkserve_mods.packed_kv.kernels.step import PAGE, Step, await_inputs, find_request, overlap, processors

_LOG2_E = 1.4426950408889634
_MERGED_AT_ONCE, _MOST_SPLITS = 32, 128


class Tiling(NamedTuple):
    rows: int
    """Of queries in a program: tokens, times the heads that share a key."""
    keys: int
    """Read in one turn of its loop."""
    warps: int
    stages: int
    waves: int
    """A context is split among programs until each multiprocessor has this many."""


TILINGS = {
    "sparse decode": Tiling(16, 128, 4, 2, 2),
    "sparse prefill": Tiling(16, 128, 4, 3, 2),
    "few rows": Tiling(16, 128, 4, 3, 12),
    "many rows": Tiling(64, 64, 4, 3, 2),
}


@triton.jit
def _accumulate(scores, values, peak, total, output):
    """One turn of the running softmax, in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    output = tl.dot(weights.to(values.dtype), values, output * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), output


@triton.jit(do_not_specialize=["requests", "splits", "table_stride"])
def _attend(
    queries,
    keys,
    values,
    cache,
    tails,
    chosen,
    outputs,
    parts,
    part_sums,
    starts,
    lengths,
    pages,
    seats,
    requests,
    splits,
    scale,
    query_stride,
    key_stride,
    value_stride,
    output_stride,
    page_stride,
    head_stride,
    table_stride,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    KVARN: tl.constexpr,
    CHOSEN: tl.constexpr,
    TOKENS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program takes `TOKENS` tokens of one request, one head of keys, and one split of the context."""
    head, heads, split = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    request, rank, start, new, earlier = find_request(
        starts, lengths, requests, tl.program_id(0), TOKENS, 0 if TOKENS == 1 else 1
    )
    rows, channels = tl.arange(0, M), tl.arange(0, D)
    first, last = earlier + rank * TOKENS, earlier + tl.minimum(rank * TOKENS + TOKENS, new) - 1
    positions = first + rows // GROUP
    real = positions <= last
    positions = tl.minimum(positions, last)
    tokens, query_heads = (start - earlier + positions).to(tl.int64), head * GROUP + rows % GROUP
    part = (tokens * heads * GROUP + query_heads) * splits + split

    blocks = last // PAGE  # Those before the last token's own.
    if CHOSEN:
        chosen += ((start + rank) * heads + head) * CHOSEN
        blocks = tl.minimum(blocks, CHOSEN - 1)
    turns = blocks * (PAGE // N) + (0 if KVARN else last % PAGE // N + 1)
    share = tl.cdiv(turns + (PAGE // N if KVARN else 0), splits)
    begin, end = split * share, tl.minimum(split * share + share, turns)
    given = tl.load(
        queries + (tokens * query_stride + query_heads * D)[:, None] + channels, real[:, None], 0.0
    )
    query = kvarn.rotate(given).to(tl.float16) if KVARN else nvfp4.to_key_order(given.to(tl.float16))
    await_inputs(OVERLAP)
    if rank * TOKENS >= new:
        return
    if (begin >= end) & (split < splits - 1):
        tl.store(part_sums + part, float("-inf"), real)
        return

    pages += request * table_stride
    cache += head * head_stride
    peak, total = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32)
    output = tl.zeros((M, D), tl.float32)
    if begin < end:
        if KVARN:
            limits, factor = positions // PAGE * PAGE, scale
            has_sink = begin == 0
            if CHOSEN:
                has_sink &= tl.max((tl.load(chosen + tl.arange(0, CHOSEN)) == 0).to(tl.int32)) != 0
            if has_sink:
                page = cache + tl.load(pages).to(tl.int64) * page_stride
                score = tl.sum(query.to(tl.float32) * kvarn.read_first_token(page, D, True), 1) * scale
                peak, total = tl.where(limits > 0, score, peak), (limits > 0).to(tl.float32)
                output = total[:, None] * kvarn.read_first_token(page, D, False)
        else:
            limits, factor = positions + 1, scale * nvfp4.SHRINK
        for turn in range(begin, end):
            block = turn // (PAGE // N)
            offset = 0 if N == PAGE else tl.multiple_of(turn * N - block * PAGE, N)
            if CHOSEN:
                block = tl.load(chosen + block)
            page = cache + tl.load(pages + block).to(tl.int64) * page_stride
            columns = block * PAGE + offset + tl.arange(0, N)
            visible = columns < limits[:, None]
            if KVARN:
                key, value = kvarn.read_keys(page, offset, N, D), kvarn.read_values(page, offset, N, D)
                visible &= columns > 0
            else:
                key, value = nvfp4.read_keys(page, offset, N, D), nvfp4.read_values(page, offset, N, D)
            scores = tl.where(visible, tl.dot(query, key.T) * factor, float("-inf"))
            peak, total, output = _accumulate(scores, value, peak, total, output)
        if KVARN:
            output = kvarn.rotate((output / tl.maximum(total, 1.0)[:, None]).to(tl.float16)) * total[:, None]
        else:
            output = nvfp4.from_value_order(output) * nvfp4.SHRINK

    if KVARN:  # noqa: SIM102 (Triton decides the outer test when it compiles.)
        if split == splits - 1:
            seat = tl.load(seats + request)
            keys += start.to(tl.int64) * key_stride + head * D
            values += start.to(tl.int64) * value_stride + head * D
            kept_keys = kvarn.find_tail(tails, seat, head, heads, D, True)
            kept_values = kvarn.find_tail(tails, seat, head, heads, D, False)
            for column in tl.range(first // PAGE * PAGE, last + 1, N, num_stages=1):
                own = column + tl.arange(0, N)
                own_keys = kvarn.read_unsealed(kept_keys, keys, key_stride, own, earlier, last + 1, D)
                own_values = kvarn.read_unsealed(kept_values, values, value_stride, own, earlier, last + 1, D)
                seen = (own <= positions[:, None]) & (own >= (positions // PAGE * PAGE)[:, None])
                own_scores = tl.where(seen, tl.dot(given, own_keys.T) * scale, float("-inf"))
                peak, total, output = _accumulate(own_scores, own_values, peak, total, output)

    output /= tl.maximum(total, 1.0)[:, None]  # A total is at least 1, or 0 if the row saw nothing.
    if splits == 1:
        tl.store(
            outputs + (tokens * output_stride + query_heads * D)[:, None] + channels, output, real[:, None]
        )
    else:
        tl.store(parts + part[:, None] * D + channels, output, real[:, None])
        tl.store(part_sums + part, peak + tl.log2(tl.maximum(total, 1.0)), real)


@triton.jit(do_not_specialize=["requests", "splits"])
def _merge(
    parts,
    part_sums,
    outputs,
    starts,
    requests,
    splits,
    output_stride,
    D: tl.constexpr,
    N: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Weigh one token's splits, for one query head. A token that only pads the batch gets zeros."""
    token, head, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, D)
    first = (token * tl.num_programs(1) + head) * splits
    real = token < tl.load(starts + requests)
    await_inputs(OVERLAP)
    peak, total, output = -1e30, 0.0, tl.zeros((D,), tl.float32)
    for base in range(0, splits, N):
        split = base + tl.arange(0, N)
        part = tl.load(parts + (first + split)[:, None] * D + channels, (split < splits)[:, None], 0.0)
        sums = tl.where(
            real, tl.load(part_sums + first + split, split < splits, float("-inf")), float("-inf")
        )
        new_peak = tl.maximum(peak, tl.max(sums))
        weights, decay = tl.exp2(sums - new_peak), tl.exp2(peak - new_peak)
        output = output * decay + tl.sum(tl.where(weights[:, None] > 0, part, 0.0) * weights[:, None], 0)
        peak, total = new_peak, total * decay + tl.sum(weights)
    tl.store(outputs + token * output_stride + head * D + channels, output / tl.maximum(total, 1.0))


def _tiling(step: Step, group: int, sparse: bool) -> Tiling:
    if sparse:
        return TILINGS["sparse decode" if step.tokens <= 64 else "sparse prefill"]
    return TILINGS["few rows" if step.max_new_tokens * group <= TILINGS["few rows"].rows else "many rows"]


def attend(
    step: Step,
    cache: torch.Tensor,
    tails: torch.Tensor | None,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    outputs: torch.Tensor,
    scale: float,
    chosen: torch.Tensor | None = None,
) -> None:
    """Attend to what has been written. Only KVarN has `tails`, and reads the step's keys and values again.

    `chosen` is [tokens, heads, count], as `indexer.choose` fills it.
    """
    (_, query_heads, size), heads = queries.shape, keys.shape[1]
    group = query_heads // heads
    tiling = _tiling(step, group, chosen is not None)
    rows = max(tiling.rows, triton.next_power_of_2(group))
    tokens = rows // group if chosen is None else 1
    programs = step.tokens if tokens == 1 else step.tokens // tokens + step.requests
    busy = min(programs, step.requests * triton.cdiv(step.max_new_tokens, tokens)) * heads
    blocks = triton.cdiv(step.max_length, formats.PAGE) if chosen is None else chosen.shape[-1]
    turns = blocks * formats.PAGE // tiling.keys
    splits = max(1, min(tiling.waves * processors(cache.device) // busy, turns, _MOST_SPLITS))
    shape = (step.tokens, query_heads, splits) if splits > 1 else (1,)
    parts = queries.new_empty((*shape, size), dtype=torch.float32)
    part_sums = queries.new_empty(shape, dtype=torch.float32)
    _attend[programs, heads, splits](
        queries,
        keys,
        values,
        cache,
        tails,
        chosen,
        outputs,
        parts,
        part_sums,
        step.starts,
        step.lengths,
        step.pages,
        step.seats,
        step.requests,
        splits,
        scale * _LOG2_E,
        queries.stride(0),
        keys.stride(0),
        values.stride(0),
        outputs.stride(0),
        cache.stride(0),
        cache.stride(1),
        step.pages.stride(0),
        GROUP=group,
        D=size,
        KVARN=tails is not None,
        CHOSEN=0 if chosen is None else chosen.shape[-1],
        TOKENS=tokens,
        M=rows,
        N=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlap(cache.device),
    )
    if splits > 1:
        _merge[step.tokens, query_heads](
            parts,
            part_sums,
            outputs,
            step.starts,
            step.requests,
            splits,
            outputs.stride(0),
            D=size,
            N=_MERGED_AT_ONCE,
            **overlap(cache.device),
        )
