"""Per-step attention metadata, which vLLM computes in Triton even for a CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata


@dataclass(frozen=True)
class IndexMetadata:
    """The fields that vLLM's CPU indexer reads, and those that our selection needs."""

    max_seq_len: int
    slot_mapping: Tensor
    starts: Tensor
    seq_lens: Tensor
    block_table: Tensor
    num_prefill_tokens: int
    num_decode_tokens: int = 0
    """Decoding needs no path of its own here, so every token counts as prefill."""


def request_of_each_token(starts: Tensor, out: Tensor, mapped_tokens: int, tokens: int) -> Tensor:
    out[:mapped_tokens] = torch.repeat_interleave(starts.diff())
    out[mapped_tokens:tokens] = 0
    return out[:tokens]


def token_positions(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's request, and its position in that request."""
    requests = torch.repeat_interleave(starts.diff()).long()
    return requests, torch.arange(len(requests)) + (lengths - starts[1:])[requests]


def compressed_slots(
    tokens: int,
    slots: Tensor,
    starts: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    page_rows: int,
    ratio: int,
    out: Tensor | None = None,
) -> Tensor:
    """The slot of the compressed row that each token completes, or -1."""
    requests, positions = token_positions(starts, lengths)
    rows = positions // ratio
    found = block_table[requests, rows // page_rows].long() * page_rows + rows % page_rows
    result = torch.full((tokens,), -1)
    result[: len(found)] = found.where(((positions + 1) % ratio == 0) & (slots[: len(found)] >= 0), -1)
    return result


def build_window_metadata(builder: Any, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
    step = common_attn_metadata
    return DeepseekSparseSWAMetadata(
        block_table=step.block_table_tensor,
        slot_mapping=step.slot_mapping,
        block_size=builder.block_size,
        token_to_req_indices=step.token_to_req_indices(builder.token_to_req_indices),
    )


def build_index_metadata(
    builder: Any, common_prefix_len: int, common_attn_metadata: Any, **_: Any
) -> IndexMetadata:
    step, spec = common_attn_metadata, builder.kv_cache_spec
    tokens, requests = step.num_actual_tokens, (step.query_start_loc, step.seq_lens, step.block_table_tensor)
    slots = compressed_slots(
        tokens, step.slot_mapping, *requests, int(spec.num_states), spec.tokens_per_state
    )
    return IndexMetadata(step.max_seq_len, slots, *requests, tokens)
