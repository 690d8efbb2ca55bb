"""Sparse attention, its compressors and its indexer. The argument orders are `vllm._cpu_ops`'s."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from sparkserve_mods.cpu_engine.deepseek_v4 import cache

# Rows of a score matrix that are held at once, so that a long prompt stays within memory.
_CHUNK = 256


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor, direction: int = 1) -> Tensor:
    """Rotate adjacent pairs at the end of the last axis, in float32. Axis 0 is the token."""
    cos, sin = cos_sin[positions].float().view(len(x), *[1] * (x.ndim - 2), cos_sin.shape[1]).chunk(2, -1)
    kept, pairs = x.float().split((x.shape[-1] - cos_sin.shape[1], cos_sin.shape[1]), -1)
    even, odd, sin = pairs[..., 0::2], pairs[..., 1::2], direction * sin
    turned = torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1)
    return torch.cat((kept, turned.flatten(-2)), -1)


def prepare_query_and_store(
    query: Tensor,
    kv: Tensor,
    positions: Tensor,
    pages: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    padded_heads: int,
    eps: float,
    page_rows: int,
) -> Tensor:
    cache.write(cache.ATTENTION, pages, page_rows, slots, rotate(kv, positions, cos_sin))
    return rotate(rms_norm(query.float(), query.shape[-1:], eps=eps), positions, cos_sin).to(query.dtype)


def attend(
    out: Tensor,
    query: Tensor,
    window_pages: Tensor,
    window_slots: Tensor,
    window_page_rows: int,
    compressed_pages: Tensor,
    compressed_slots: Tensor,
    compressed_page_rows: int,
    sinks: Tensor,
    scale: float,
) -> None:
    """Each token attends to the rows that its two lists of slots name, which are both keys and values."""
    for start in range(0, len(query), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        window, in_window = _gather(window_pages, window_page_rows, window_slots[chunk])
        compressed, chosen = _gather(compressed_pages, compressed_page_rows, compressed_slots[chunk])
        rows = torch.cat((window, compressed))
        scores = query[chunk].float() @ rows.T * scale
        scores.masked_fill_(~torch.cat((in_window, chosen), 1)[:, None], -torch.inf)
        with_sinks = torch.cat((scores, sinks[:, None].expand(len(scores), -1, 1)), -1)
        out[chunk] = with_sinks.softmax(-1)[..., :-1] @ rows


def _gather(pages: Tensor, page_rows: int, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows that `slots` names, and which of them each token sees."""
    distinct, columns = slots.unique(return_inverse=True)
    visible = torch.zeros(len(slots), len(distinct), dtype=torch.bool).scatter_(1, columns, True)
    real = distinct >= 0
    return cache.read(cache.ATTENTION, pages, page_rows, distinct[real]), visible[:, real]


def save_compressor_states(
    kv: Tensor, score: Tensor, position_bias: Tensor, positions: Tensor, states: Tensor, slots: Tensor
) -> None:
    tokens = (slots >= 0).nonzero().flatten()
    biased = score[tokens] + position_bias[positions[tokens] % len(position_bias)]
    page_rows = states.shape[1]
    states[slots[tokens] // page_rows, slots[tokens] % page_rows] = torch.cat((kv[tokens], biased), -1)


def compress(
    form: cache.RowFormat,
    states: Tensor,
    state_slots: Tensor,
    positions: Tensor,
    slots: Tensor,
    norm_weight: Tensor,
    eps: float,
    cos_sin: Tensor,
    pages: Tensor,
    page_rows: int,
    ratio: int,
) -> None:
    """For each token that ends a window, pool the window's states into one cache row."""
    tokens = (slots >= 0).nonzero().flatten()
    sources, size = state_slots[tokens], len(norm_weight)
    window = states[sources // states.shape[1], sources % states.shape[1]].unflatten(-1, (2, -1))
    if sources.shape[1] > ratio:
        # Overlapping windows: the earlier tokens give the first half of their state, the later the second.
        window = torch.cat((window[:, :ratio, :, :size], window[:, ratio:, :, size:]), 1)
    absent = (sources < 0)[..., None]
    values, scores = window[:, :, 0].masked_fill(absent, 0), window[:, :, 1].masked_fill(absent, -torch.inf)
    pooled = rms_norm((values * scores.softmax(1)).sum(1), (size,), norm_weight, eps)
    cache.write(form, pages, page_rows, slots[tokens], rotate(pooled, positions[tokens] + 1 - ratio, cos_sin))


def prepare_index_query(
    positions: Tensor,
    query: Tensor,
    cos_sin: Tensor,
    query_out: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    weights_out: Tensor,
) -> None:
    """Quantize the indexer's queries, and fold their scales into the heads' weights."""
    fp8, exponents = cache.quantize(rotate(query, positions, cos_sin))
    query_out.copy_(fp8)
    weights_out.copy_(weights * exponents[..., 0].exp2() * softmax_scale * head_scale)


def choose_rows(query: Tensor, weights: Tensor, keys: Tensor, visible_counts: Tensor, out: Tensor) -> None:
    """Write the numbers of each token's best keys among its first `visible_counts`, then -1."""
    out.fill_(-1)
    for start in range(0, len(query), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        scores = ((query[chunk].float() @ keys.T).relu() * weights[chunk, :, None]).sum(1)
        counts = visible_counts[chunk, None]
        scores.masked_fill_(torch.arange(len(keys)) >= counts, -torch.inf)
        best = scores.topk(min(out.shape[1], len(keys))).indices
        out[chunk, : best.shape[1]] = best.where(best < counts, -1)
