"""Operators that assemble a batch and record its result. The argument orders are `vllm._cpu_ops`'s.

vLLM keeps one row of state for each live request. `states[i]` is the row of the batch's i-th request,
and `starts[i]:starts[i + 1]` are that request's tokens in the batch.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _requests(states: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Each request's place in the batch, its state row, and the start and end of its tokens."""
    bounds = starts.tolist()
    for index, state in enumerate(states.tolist()):
        yield index, state, bounds[index], bounds[index + 1]


def prepare_prefill_inputs(
    input_ids: Tensor,
    lookahead: Tensor,
    states: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for _, state, start, end in _requests(states, starts):
        done, length = int(computed[state]), int(prompt_lengths[state])
        if done >= length:
            continue
        after = done + end - start
        input_ids[start:end] = tokens[state, done:after]
        for step in range(len(lookahead)):
            lookahead[step, state] = tokens[state, after + step] if after + step < length else 0


def next_prompt_tokens(
    count: int, starts: Tensor, states: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each token of the batch."""
    following = torch.zeros(count, dtype=torch.int64)
    for _, state, start, end in _requests(states, starts):
        known = tokens[state, int(computed[state]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def prepare_positions(
    states: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths[len(states) :] = 0
    for index, state, start, end in _requests(states, starts):
        done = int(computed[state])
        lengths[index] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def insert_sampled_tokens(
    input_ids: Tensor,
    states: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *_draft_arguments: object,
) -> Tensor:
    """Feed each decoding request its last token, and return the rows whose logits are wanted.

    There are no draft tokens, because the platform refuses speculative decoding.
    """
    for index, state, _, end in _requests(states, starts):
        if lengths[index] > prompt_lengths[state]:
            input_ids[end - 1] = int(last_sampled[state])
    return starts[1 : len(states) + 1].long() - 1


def record_step(
    states: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    for index, state in enumerate(states.tolist()):
        if state < 0:
            continue
        for token in sampled[index, : int(sampled_counts[index])].tolist():
            last_sampled[state] = tokens[state, int(lengths[state])] = token
            lengths[state] += 1
            if token_counts is not None:
                token_counts[state, token] += 1
        scheduled = 0 if starts is None else starts[index + 1] - starts[index]
        computed[state] += scheduled - rejected_counts[index]


def gather_block_table(
    table: Tensor, gathered: Tensor, states: Tensor, block_counts: Tensor, padded_requests: int
) -> None:
    gathered[len(states) : padded_requests] = 0
    for index, state in enumerate(states.tolist()):
        count = int(block_counts[state])
        gathered[index, :count] = table[state, :count]


def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    states: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding_slot: int,
) -> None:
    slots[:] = padding_slot
    for _, state, start, end in _requests(states, starts):
        if enabled and state >= 0:
            at = positions[start:end]
            slots[start:end] = table[state, at // block_size].long() * block_size + at % block_size


def compute_encoder_slots(
    starts: Tensor, positions: Tensor, table: Tensor, slots: Tensor, block_size: int
) -> None:
    """An encoder keeps no state: `table` has a row for each request of the batch, in a cache for one step."""
    compute_slot_mapping(table, slots, torch.arange(len(table)), starts, positions, block_size, True, -1)
