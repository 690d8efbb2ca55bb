"""Attention over a paged cache, and unquantized experts. The argument names are `vllm._cpu_ops`'s."""

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from sparkserve_mods.cpu_engine.errors import unsupported


def store_keys_and_values(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    isa: str,
    **_fp8_arguments: object,
) -> None:
    """Write into caches of shape `[blocks, heads, block size, head size]`. Slot -1 is padding."""
    rows = (slot_mapping >= 0).nonzero().flatten()
    slots, block_size = slot_mapping[rows], key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[rows]
    value_cache[slots // block_size, :, slots % block_size] = value[rows]


def paged_attention(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: Tensor | None,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    s_aux: Tensor | None,
    dynamic_causal: Tensor | None = None,
    **_kernel_arguments: object,
) -> None:
    for feature, wanted in (
        ("attention that is bidirectional for some requests only", dynamic_causal is not None),
        ("ALiBi", alibi_slopes is not None),
        ("attention sinks", s_aux is not None),
        ("soft-capped attention", bool(softcap)),
    ):
        if wanted:
            raise unsupported(feature)
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for index, length in enumerate(seq_lens.tolist()):
        start, end = starts[index], starts[index + 1]
        if start == end:
            continue
        blocks = block_table[index, : -(-length // block_size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = distance.abs() < (sliding_window if sliding_window > 0 else length)
        if causal:
            visible &= distance >= 0
        attended = scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


def mixture_of_experts(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor | None,
    w2_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    act: str,
    isa: str,
    skip_weighted: bool = False,
) -> None:
    if act != "silu":
        raise unsupported(f"experts with the activation {act}")
    if w13_bias is not None or w2_bias is not None:
        raise unsupported("experts with biases")
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = linear(x[rows], w13[expert]).chunk(2, -1)
        result = linear(silu(gate) * up, w2[expert]).float()
        total.index_add_(0, rows, result if skip_weighted else result * topk_weights[rows, slots, None])
    out.copy_(total)
