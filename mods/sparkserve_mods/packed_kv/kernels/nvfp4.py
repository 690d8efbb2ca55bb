"""Writes and reads nvfp4 pages.

One head's page, for vectors of D values:

    key codes     [PAGE, D / 4]   16 bits    four codes each: signs in the top four bits, sizes below
    key scales    [PAGE, D / 16]  E4M3
    value codes   [D / 4, PAGE]   16 bits
    value scales  [D / 16, PAGE]  E4M3

A page of index keys ends after the key scales. Two neighbouring 16-bit words hold the two values that a
tensor core wants in one register, so they are unpacked together and never moved. Channels are stored in an
order in which a thread needs only one or two of a token's scales; the queries and the output are reordered.
"""

import torch
import triton
import triton.language as tl

from sparkserve_mods.packed_kv.kernels.step import (
    PAGE,
    Step,
    at,
    await_inputs,
    begin_writing,
    halves,
    overlap,
)

SHRINK = tl.constexpr(128.0)
"""The readers return values divided by this, which makes every one exact in float16."""
_TOKENS = 4


@triton.jit
def to_key_order(x):
    rows: tl.constexpr = x.shape[0]
    return x.reshape(rows, x.shape[1] // 16, 8, 2).permute(0, 2, 1, 3).reshape(x.shape)


@triton.jit
def _to_value_order(x):
    return x.reshape(x.shape[0], x.shape[1] // 16, 16).permute(0, 2, 1).reshape(x.shape)


@triton.jit
def from_value_order(x):
    return x.reshape(x.shape[0], 16, x.shape[1] // 16).permute(0, 2, 1).reshape(x.shape)


@triton.jit
def _unpack(words, plane):
    """Take one pair of codes from each word. Placed in a float16, E2M1 is 2**-14 of itself."""
    return halves(((words << plane) & -0x7FFF8000) | ((words << 3 * plane) & 0x0E000E00))


@triton.jit
def _scales(codes):
    """E4M3 bytes as float16, times 2**7."""
    return ((codes & 0x7F).to(tl.int16) << 7).to(tl.float16, bitcast=True) * 32768.0


@triton.jit
def read_keys(page, first, N: tl.constexpr, D: tl.constexpr):
    """[N, D] in key order, from the page's token `first`."""
    tokens = first + tl.arange(0, N)[:, None]
    words = tl.load(at(page, 0, tl.int32) + tokens * (D // 8) + tl.arange(0, D // 8))
    codes = _unpack(words[:, None, :], tl.arange(0, 4)[None, :, None])
    scales = _scales(tl.load(page + PAGE * D // 2 + tokens * (D // 16) + tl.arange(0, D // 16)))
    return (codes.reshape(N, 8, D // 16, 2) * scales[:, None, :, None]).reshape(N, D)


@triton.jit
def read_values(page, first, N: tl.constexpr, D: tl.constexpr):
    """[N, D] in value order, from the page's token `first`."""
    page += PAGE * D * 9 // 16
    pairs = tl.arange(0, D // 4)[:, None] * (PAGE // 2) + tl.arange(0, N // 2)
    codes = _unpack(tl.load(at(page, 2 * first, tl.int32) + pairs)[None], tl.arange(0, 4)[:, None, None])
    groups = tl.arange(0, D // 16)[:, None] * PAGE
    scales = _scales(tl.load(page + PAGE * D // 2 + groups + first + tl.arange(0, N)))
    return (codes.reshape(16, D // 16, N) * scales[None]).reshape(D, N).T


@triton.jit
def _encode(x):
    """[rows, D] to E2M1 codes of the same shape, and [rows, D / 16] E4M3 scales. Ties go to even."""
    groups = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 16, 16)
    sizes = tl.abs(groups)
    wanted = tl.minimum(tl.maximum(tl.max(sizes, 2) * (1 / 6), 2.0**-9), 448.0)
    bits = wanted.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (wanted * 512.0 + 8388608.0).to(tl.int32, bitcast=True) & 0xFF
    scale_codes = tl.where(wanted < 2.0**-6, subnormal, normal)
    unit = (_scales(scale_codes).to(tl.float32) / SHRINK)[:, :, None]
    codes = tl.where(groups < 0, 8, 0) + (sizes > 0.25 * unit) + (sizes >= 0.75 * unit)
    codes = codes + (sizes > 1.25 * unit) + (sizes >= 1.75 * unit) + (sizes > 2.5 * unit)
    codes = codes + (sizes >= 3.5 * unit) + (sizes > 5.0 * unit)
    return codes.reshape(x.shape), scale_codes.to(tl.uint8)


@triton.jit
def _pack(codes):
    planes = codes.reshape(codes.shape[0], 4, codes.shape[1] // 4)
    plane = tl.arange(0, 4)[None, :, None]
    return tl.sum(((planes >> 3) << (15 - plane)) | ((planes & 7) << (9 - 3 * plane)), 1).to(tl.int16)


@triton.jit(do_not_specialize=["tokens", "beside"])
def _write(
    keys,
    values,
    cache,
    slots,
    tokens,
    beside,
    key_stride,
    value_stride,
    page_stride,
    head_stride,
    D: tl.constexpr,
    N: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    begin_writing(beside, OVERLAP)
    token, head = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)[:, None], tl.program_id(1)
    slot = tl.load(slots + token, token < tokens, -1)
    page, offset = cache + slot // PAGE * page_stride + head * head_stride, slot % PAGE
    channels, words, groups = head * D + tl.arange(0, D), tl.arange(0, D // 4), tl.arange(0, D // 16)
    if tl.program_id(2) == 0:
        codes, scales = _encode(tl.load(keys + token * key_stride + channels, token < tokens, 0.0))
        tl.store(at(page, 0, tl.int16) + offset * (D // 4) + words, _pack(to_key_order(codes)), slot >= 0)
        tl.store(page + PAGE * D // 2 + offset * (D // 16) + groups, scales, slot >= 0)
    else:
        page += PAGE * D * 9 // 16
        codes, scales = _encode(tl.load(values + token * value_stride + channels, token < tokens, 0.0))
        tl.store(at(page, 0, tl.int16) + offset + words * PAGE, _pack(_to_value_order(codes)), slot >= 0)
        tl.store(page + PAGE * D // 2 + offset + groups * PAGE, scales, slot >= 0)
    await_inputs(OVERLAP)


def write(
    step: Step,
    cache: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor | None = None,
    *,
    beside: bool = False,
) -> None:
    """Store the step's tokens. Index keys have no values."""
    _, heads, size = keys.shape
    second = keys if values is None else values
    _write[triton.cdiv(step.tokens, _TOKENS), heads, 1 if values is None else 2](
        keys,
        second,
        cache,
        step.slots,
        step.tokens,
        int(beside),
        keys.stride(0),
        second.stride(0),
        cache.stride(0),
        cache.stride(1),
        D=size,
        N=_TOKENS,
        num_warps=2,
        **overlap(cache.device),
    )
