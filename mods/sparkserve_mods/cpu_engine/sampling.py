"""Sampling operators. The argument orders are `vllm._cpu_ops`'s; `states` is explained in `batch`."""

import torch
from torch import Tensor


def sample(
    logits: Tensor,
    states: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_precision_arguments: object,
) -> Tensor:
    """One token for each row. A draw depends on the seed and the position alone, not on the batch."""
    tokens = logits.argmax(-1)
    for row, state in enumerate(states.tolist()):
        if (temperature := float(temperatures[state])) > 0:
            seed = hash((int(seeds[state]), int(positions[row]))) % 2**63
            uniform = torch.rand(
                logits.shape[-1], dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
            )
            scaled = logits[row].double() / (temperature if apply_temperature else 1)
            # The Gumbel-max draw, unlike torch.multinomial, cannot raise on a row that is all masked.
            tokens[row] = (scaled - (-uniform.log()).log()).argmax()
    return tokens


def apply_logit_bias(
    logits: Tensor,
    states: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    minimum_lengths: Tensor,
    stop_counts: Tensor,
    restore_if_all_masked: Tensor,
    stop_ids: Tensor,
    check_all_masked: bool,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`, in place."""
    for index, state in enumerate(states.tolist()):
        row = logits[index]
        if count := int(allowed_counts[state]):
            ids = allowed_ids[state, :count].long()
            kept = row[ids]
            row.fill_(-torch.inf)[ids] = kept
        count = int(bias_counts[state])
        row[bias_ids[state, :count].long()] += biases[state, :count]
        if positions[index] + 1 < minimum_lengths[state]:
            ids = stop_ids[state, : int(stop_counts[state])].long()
            kept, row[ids] = row[ids], -torch.inf
            if check_all_masked and restore_if_all_masked[state] and row.isneginf().all():
                row[ids] = kept


def mask_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits.clone(), k, p))
