"""Routing, the last hyper-connection and the block-scaled FP8 product."""

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, softplus


def route(
    *,
    router_logits: Tensor,
    top_k: int,
    renormalize: bool,
    e_score_correction_bias: Tensor | None,
    routed_scaling_factor: float,
    input_ids: Tensor | None,
    hash_indices_table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Choose each token's experts, and return their weights and ids.

    The hash table or the biased scores choose; the unbiased scores weigh.
    """
    scores = softplus(router_logits.float()).sqrt()
    if hash_indices_table is not None:
        ids = hash_indices_table[input_ids].long()
    else:
        ids = (scores + e_score_correction_bias).topk(top_k).indices
    weights = scores.gather(1, ids)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    return routed_scaling_factor * weights, ids.int()


def collapse_streams(
    streams: Tensor, projection: Tensor, scale: Tensor, base: Tensor, gate_eps: float, norm_eps: float
) -> Tensor:
    flat = streams.flatten(1).float()
    gates = (linear(rms_norm(flat, flat.shape[1:], eps=norm_eps), projection) * scale + base).sigmoid()
    return ((gates + gate_eps)[..., None] * streams).sum(1).to(streams.dtype)


def block_fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    block: list[int],
    bias: Tensor | None,
    dtype: torch.dtype,
    _packed: bool,
) -> Tensor:
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    matrix = weight.float() * spread[: weight.shape[0], : weight.shape[1]]
    return linear(x.float(), matrix, None if bias is None else bias.float()).to(dtype)


def grouped_product(out: Tensor, x: Tensor, weight: Tensor, _packed: bool, _scale: None) -> None:
    out.copy_(x.float() @ weight.float().mT)
