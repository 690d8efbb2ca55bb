"""Seals and reads KVarN tiles.

One head's page, for vectors of D values, all after the Hadamard rotation:

    key codes    [PAGE, D / 4]  16 bits, four codes each
    value codes  [D / 8, PAGE]  16 bits, eight codes each
    keys         step [D], base [D], scale [PAGE], first token [D]      float16
    values       step [PAGE], base [PAGE], scale [D], first token [D]   float16

A value is `(code * step + base) * scale`. A code is read as the top bits of a subnormal float16, so the steps
are stored times 2**(14 + bits). Every page has room for its first token unrounded, because any page can begin
a sequence, where that token is the attention sink.

A tile is sealed in every step that writes its last token, draft or not, from the step's tokens and the
request's tail. A step that rewrites any of its tokens is followed by one that rewrites the last. So a page is
right as soon as all its tokens are final, which is when vLLM may hand it to another request, and nothing
has to be undone after a rejected draft. A request that resumes does so at a page's start, and needs no tail.
"""

import torch
import triton
import triton.language as tl

from sparkserve_mods.packed_kv import formats
from sparkserve_mods.packed_kv.kernels.step import (
    PAGE,
    Step,
    at,
    await_inputs,
    begin_writing,
    find_request,
    halves,
    overlap,
)

_KEY_BITS, _VALUE_BITS = tl.constexpr(formats.KEY_BITS), tl.constexpr(formats.VALUE_BITS)
_ROUNDS, _MEAN_SHARE = tl.constexpr(formats.BALANCING_ROUNDS), tl.constexpr(formats.MEAN_SHARE)
_TAIL = tl.constexpr(formats.TAIL)


@triton.jit
def _signs(N: tl.constexpr, dtype: tl.constexpr):
    common = tl.arange(0, N)[:, None] & tl.arange(0, N)
    return (1.0 - 2.0 * ((0x6996 >> common) & 1)).to(dtype)  # The constant holds the parities of 0 to 15.


@triton.jit
def rotate(x):
    """Rotate each row of a 16-bit [rows, D], to float32. A second rotation undoes the first."""
    D: tl.constexpr = x.shape[1]
    matrix = _signs(D // 16, x.dtype)[:, None, :, None] * _signs(16, x.dtype)[None, :, None, :]
    return tl.dot(x, matrix.reshape(D, D)) * D**-0.5


@triton.jit
def _vectors(page, D: tl.constexpr, KEYS: tl.constexpr):
    """Where the steps, bases, scales and first token of the keys or the values begin."""
    steps = at(page, PAGE * D * 3 // 4 + (0 if KEYS else 6 * D + 2 * PAGE), tl.float16)
    rows: tl.constexpr = D if KEYS else PAGE
    return steps, steps + rows, steps + 2 * rows, steps + rows + D + PAGE


@triton.jit
def _unpack(words, plane, BITS: tl.constexpr):
    """Take one pair of codes from each word, as float16 values that are 2**-(14 + BITS) of them."""
    shift = 10 - (plane + 1) * BITS
    moved = (words >> tl.maximum(-shift, 0)) << tl.maximum(shift, 0)
    return halves(moved & (0x03C003C0 if BITS == 4 else 0x03000300))


@triton.jit
def _in_pairs(vector, first, N: tl.constexpr):
    """[N] float16 values, for the axis along which a thread holds pairs. Triton prefetches only words."""
    return halves(tl.load((vector + first).to(tl.pointer_type(tl.int32)) + tl.arange(0, N // 2))).reshape(N)


@triton.jit
def _singly(vector, first, N: tl.constexpr):
    """The same, for the other axis."""
    places = tl.arange(0, N)
    words = tl.load((vector + first).to(tl.pointer_type(tl.int32)) + places // 2)
    return (words >> places % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def read_keys(page, first, N: tl.constexpr, D: tl.constexpr):
    """[N, D], rotated, from the page's token `first`."""
    words = tl.load(
        at(page, 0, tl.int32) + (first + tl.arange(0, N))[:, None] * (D // 8) + tl.arange(0, D // 8)
    )
    codes = _unpack(words[:, None, :], tl.arange(0, 4)[None, :, None], _KEY_BITS).reshape(N, D)
    steps, bases, scales, _ = _vectors(page, D, True)
    return (codes * _in_pairs(steps, 0, D) + _in_pairs(bases, 0, D)) * _singly(scales, first, N)[:, None]


@triton.jit
def read_values(page, first, N: tl.constexpr, D: tl.constexpr):
    """[N, D], rotated, from the page's token `first`."""
    pairs = tl.arange(0, D // 8)[:, None] * (PAGE // 2) + tl.arange(0, N // 2)
    words = tl.load(at(page, PAGE * D // 2 + 2 * first, tl.int32) + pairs)
    codes = _unpack(words[None], tl.arange(0, 8)[:, None, None], _VALUE_BITS).reshape(D, N)
    steps, bases, scales, _ = _vectors(page, D, False)
    return (
        (codes * _in_pairs(steps, first, N) + _in_pairs(bases, first, N)) * _singly(scales, 0, D)[:, None]
    ).T


@triton.jit
def read_first_token(page, D: tl.constexpr, KEYS: tl.constexpr):
    return tl.load(_vectors(page, D, KEYS)[3] + tl.arange(0, D)).to(tl.float32)


@triton.jit
def find_tail(tails, seat, head, heads, D: tl.constexpr, KEYS: tl.constexpr):
    return tails + ((seat.to(tl.int64) * heads + head) * 2 + (0 if KEYS else 1)) * (_TAIL * D)


@triton.jit
def read_unsealed(tail, fresh, stride, positions, earlier, end, D: tl.constexpr):
    """The tokens at `positions` in 16 bits: from the tail, or from `fresh`, the request's first new token."""
    positions = positions[:, None]
    kept = tail + positions % _TAIL * D
    rows = tl.where(positions < earlier, kept, fresh + (positions - earlier).to(tl.int64) * stride)
    return tl.load(tl.multiple_of(rows, [16, 16]) + tl.arange(0, D), positions < end, 0.0)


@triton.jit
def _inverse_spread(x, axis: tl.constexpr):
    mean = tl.sum(x, axis, keep_dims=True) / x.shape[axis]
    return tl.rsqrt(tl.sum(x * x, axis, keep_dims=True) / x.shape[axis] - mean * mean * _MEAN_SHARE + 1e-12)


@triton.jit
def _seal(page, tile, KEYS: tl.constexpr):
    """Round a [PAGE, D] tile into its page. Keys get a range for each channel, and values for each token."""
    D: tl.constexpr = tile.shape[1]
    BITS: tl.constexpr = _KEY_BITS if KEYS else _VALUE_BITS
    ALONG: tl.constexpr = 0 if KEYS else 1
    TOP: tl.constexpr = 15.0 if KEYS else 3.0
    STORED: tl.constexpr = 2.0**18 if KEYS else 2.0**16
    tokens, channels = tl.arange(0, PAGE)[:, None], tl.arange(0, D)[None, :]
    steps, bases, scales, first_token = _vectors(page, D, KEYS)
    x = rotate(tile)
    tl.store(first_token + channels, tl.sum(tl.where(tokens == 0, x, 0.0), 0, keep_dims=True))

    inverse = tl.full((PAGE, 1) if KEYS else (1, D), 1.0, tl.float32)
    for _ in range(_ROUNDS):
        inverse = _inverse_spread(x * _inverse_spread(x * inverse, ALONG), 1 - ALONG)
    scale = tl.maximum(tl.max(tl.abs(x * inverse)) / inverse, 2.0**-14).to(tl.float16)
    x *= 1.0 / scale.to(tl.float32)
    low, high = tl.min(x, ALONG, keep_dims=True), tl.max(x, ALONG, keep_dims=True)
    step, base = tl.maximum((high - low) * (STORED / TOP), 2.0**-14).to(tl.float16), low.to(tl.float16)
    codes = (x - base.to(tl.float32)) * (1.0 / step.to(tl.float32) * STORED)
    codes = tl.minimum(tl.maximum(codes + 0.5, 0.0), TOP).to(tl.int32)

    planes = codes.reshape(PAGE, 16 // BITS, D * BITS // 16)
    packed = tl.sum(planes << (tl.arange(0, 16 // BITS) * BITS)[None, :, None], 1).to(tl.int16)
    words = tl.arange(0, D * BITS // 16)
    if KEYS:
        tl.store(at(page, 0, tl.int16) + tokens * (D // 4) + words, packed)
    else:
        tl.store(at(page, PAGE * D // 2, tl.int16) + tokens + words * PAGE, packed)
    tl.store(steps + (channels if KEYS else tokens), step)
    tl.store(bases + (channels if KEYS else tokens), base)
    tl.store(scales + (tokens if KEYS else channels), scale)


@triton.jit(do_not_specialize=["requests", "seal", "keep", "beside"])
def _write(
    keys,
    values,
    cache,
    tails,
    starts,
    lengths,
    slots,
    seats,
    requests,
    seal,
    keep,
    beside,
    key_stride,
    value_stride,
    page_stride,
    head_stride,
    D: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program takes the keys or the values of one head, in one tile that the step touches."""
    begin_writing(beside, OVERLAP)
    request, rank, start, new, earlier = find_request(starts, lengths, requests, tl.program_id(0), PAGE, 2)
    first, end, head = (earlier // PAGE + rank) * PAGE, earlier + new, tl.program_id(1)
    slot = tl.load(slots + start + tl.minimum(first + PAGE, end) - 1 - earlier, (new > 0) & (first < end), -1)
    positions, seat = first + tl.arange(0, PAGE), tl.load(seats + request)
    page = cache + slot // PAGE * page_stride + head * head_stride
    for side in tl.static_range(2):
        if (tl.program_id(2) == side) & (slot >= 0):
            stride = value_stride if side else key_stride
            fresh = (values if side else keys) + start.to(tl.int64) * stride + head * D
            tail = find_tail(tails, seat, head, tl.num_programs(1), D, side == 0)
            if (keep != 0) & (first + _TAIL >= end):
                is_new = ((positions >= earlier) & (positions < end))[:, None]
                rows = tl.load(fresh + (positions - earlier)[:, None] * stride + tl.arange(0, D), is_new)
                tl.store(tail + (positions % _TAIL)[:, None] * D + tl.arange(0, D), rows, is_new)
            if (seal != 0) & (first + PAGE <= end):
                _seal(page, read_unsealed(tail, fresh, stride, positions, earlier, end, D), side == 0)
    await_inputs(OVERLAP)


def write(
    step: Step,
    cache: torch.Tensor,
    tails: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    seal: bool,
    keep: bool,
    beside: bool = False,
) -> None:
    """Seal the tiles that the step completes, or keep its last tokens in the tails, or both."""
    _, heads, size = keys.shape
    _write[step.tokens // formats.PAGE + 2 * step.requests, heads, 2](
        keys,
        values,
        cache,
        tails,
        step.starts,
        step.lengths,
        step.slots,
        step.seats,
        step.requests,
        int(seal),
        int(keep),
        int(beside),
        keys.stride(0),
        values.stride(0),
        cache.stride(0),
        cache.stride(1),
        D=size,
        num_warps=8,
        **overlap(cache.device),
    )
