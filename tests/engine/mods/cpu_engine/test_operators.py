"""The CPU engine's operators against direct computations."""

import pytest
import torch
from torch import tensor

from sparkserve_mods.cpu_engine import batch, layers, sampling
from sparkserve_mods.cpu_engine.deepseek_v4 import attention, cache
from sparkserve_mods.cpu_engine.errors import UnsupportedOnCpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_step_with_one_prefill_and_one_decode():
    # State row 2 is three tokens into a prompt of six. Row 0 has finished its prompt of two and sampled 99.
    states, starts = tensor([2, 0]), tensor([0, 2, 3])
    tokens = tensor([[10, 11, 99, 0, 0, 0, 0], [0] * 7, [20, 21, 22, 23, 24, 25, 0]])
    prompt_lengths, computed, last = tensor([2, 0, 6]), tensor([2, 0, 3]), tensor([99, 0, 0])
    ids, positions, lengths = torch.full((3, 3), -7)
    lookahead = torch.zeros(2, 3, dtype=torch.long)

    batch.prepare_prefill_inputs(ids, lookahead, states, starts, tokens, prompt_lengths, computed)
    batch.prepare_positions(states, starts, computed, positions, lengths)
    wanted = batch.insert_sampled_tokens(ids, states, last, starts, lengths, prompt_lengths)
    assert (ids.tolist(), positions.tolist(), lengths.tolist()) == ([23, 24, 99], [3, 4, 2], [5, 3, 0])
    assert (wanted.tolist(), lookahead[:, 2].tolist()) == ([1, 2], [25, 0])
    assert batch.next_prompt_tokens(3, starts, states, computed, tokens).tolist() == [24, 25, 0]

    totals, counts = tensor([3, 0, 6]), torch.zeros(3, 100, dtype=torch.long)
    sampled = (tensor([[5], [42]]), tensor([0, 1]), tensor([0, 0]))
    batch.record_step(states, computed, last, counts, *sampled, starts, tokens, totals)
    assert (computed.tolist(), totals.tolist(), last.tolist()) == ([3, 0, 5], [4, 0, 6], [42, 0, 0])
    assert (tokens[0, 3], counts.nonzero().tolist()) == (42, [[0, 42]])


def test_block_tables_and_slots_are_padded():
    table, states = tensor([[7, 3], [0, 0], [5, 9]]), tensor([2, 0])
    gathered, slots = torch.ones(3, 2, dtype=torch.long), torch.zeros(4, dtype=torch.long)
    batch.gather_block_table(table, gathered, states, tensor([2, 0, 2]), 3)
    batch.compute_slot_mapping(table, slots, states, tensor([0, 2, 3]), tensor([3, 4, 2]), 4, True, -1)
    assert (gathered.tolist(), slots.tolist()) == ([[5, 9], [7, 3], [0, 0]], [23, 36, 30, -1])


def test_an_encoders_requests_each_begin_a_block():
    slots = torch.zeros(5, dtype=torch.long)
    batch.compute_encoder_slots(
        tensor([0, 3, 5]), tensor([0, 1, 2, 0, 1]), tensor([[0, 1], [2, 3]]), slots, 2
    )
    assert slots.tolist() == [0, 1, 2, 4, 5]


def test_samples_follow_the_tempered_distribution_and_the_seed():
    logits, draws = tensor([0.0, 1.0, 2.0, -torch.inf]), 4000

    def draw(temperature, seed, positions):
        rows, states = logits.expand(len(positions), -1), torch.zeros_like(positions)
        return sampling.sample(rows, states, tensor([temperature]), tensor([seed]), positions, True)

    tokens = draw(2.0, 1, torch.arange(draws))
    assert torch.allclose(tokens.bincount(minlength=4) / draws, (logits / 2).softmax(0), atol=0.03)
    assert torch.equal(draw(2.0, 1, torch.arange(50, 90)), tokens[50:90])
    assert not torch.equal(draw(2.0, 2, torch.arange(50, 90)), tokens[50:90])
    assert draw(0.0, 1, torch.arange(3)).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("allowed", "position", "expected"),
    [
        ([], 9, [0, 1, 7, 3]),
        ([], 2, [0, -torch.inf, 7, 3]),
        ([1, 2], 9, [-torch.inf, 1, 7, -torch.inf]),
        ([1], 2, [-torch.inf, 1, -torch.inf, -torch.inf]),
    ],
)
def test_allowed_tokens_bias_and_minimum_length(allowed, position, expected):
    logits, one = torch.arange(4.0)[None], tensor([1])
    allow = (tensor([len(allowed)]), tensor([allowed]))
    bias, stop = (one, tensor([[2]]), tensor([[5.0]])), (tensor([5]), one, one, tensor([[1]]))
    sampling.apply_logit_bias(logits, tensor([0]), tensor([position]), *allow, *bias, *stop, True)
    assert logits[0].tolist() == expected


def paged_attention(**changes):
    """Three new tokens of a request of ten, whose four query heads share two key heads."""
    query, (key, value) = torch.randn(3, 4, 8), torch.randn(2, 11, 2, 8)
    caches, blocks = torch.full((2, 5, 2, 4, 8), torch.nan), tensor([3, 0, 2])
    slots = torch.cat(((blocks[:, None] * 4 + torch.arange(4)).flatten()[:10], tensor([-1])))
    layers.store_keys_and_values(key, value, *caches, slots, "vec")
    assert caches[:, 4].isnan().all()
    arguments = {"causal": True, "alibi_slopes": None, "sliding_window": -1, "softcap": 0, "s_aux": None}
    layers.paged_attention(
        query=query,
        key_cache=caches[0],
        value_cache=caches[1],
        output=(output := torch.empty_like(query)),
        query_start_loc=tensor([0, 3]),
        seq_lens=tensor([10]),
        scale=0.3,
        block_table=blocks[None],
        **(arguments | changes),
    )
    return output, query, key, value


@pytest.mark.parametrize("window", [-1, 4])
def test_paged_attention_equals_the_definition(window):
    output, query, key, value = paged_attention(sliding_window=window)
    for token in range(3):
        seen = slice(8 + token - window if window > 0 else 0, 8 + token)
        for head in range(4):
            weights = (key[seen, head // 2] @ query[token, head] * 0.3).softmax(0)
            assert torch.allclose(output[token, head], weights @ value[seen, head // 2], atol=1e-5)


@pytest.mark.parametrize("window", [-1, 2])
def test_bidirectional_attention_equals_the_definition(window):
    output, query, key, value = paged_attention(causal=False, sliding_window=window)
    for token in range(3):
        seen = slice(6 + token, min(9 + token, 10)) if window > 0 else slice(10)
        for head in range(4):
            weights = (key[seen, head // 2] @ query[token, head] * 0.3).softmax(0)
            assert torch.allclose(output[token, head], weights @ value[seen, head // 2], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        ({"dynamic_causal": tensor([True])}, "attention that is bidirectional for some"),
        ({"alibi_slopes": torch.ones(4)}, "ALiBi"),
        ({"s_aux": torch.ones(4)}, "attention sinks"),
        ({"softcap": 30.0}, "soft-capped attention"),
    ],
)
def test_an_attention_feature_that_is_missing_is_named(change, feature):
    with pytest.raises(UnsupportedOnCpu, match=f"does not support {feature}"):
        paged_attention(**change)


def test_unquantized_experts_equal_the_definition():
    x, w13, w2, weights = torch.randn(2, 4), torch.randn(3, 10, 4), torch.randn(3, 4, 5), torch.rand(2, 2)
    ids, out = tensor([[2, 0], [1, -1]]), torch.empty(2, 4)
    layers.mixture_of_experts(out, x, w13, w2, None, None, weights, ids, "silu", "vec")

    def term(row, slot):
        gate, up = (w13[ids[row, slot]] @ x[row]).chunk(2)
        return weights[row, slot] * w2[ids[row, slot]] @ (gate * gate.sigmoid() * up)

    assert torch.allclose(out, torch.stack((term(0, 0) + term(0, 1), term(1, 0))), atol=1e-5)
    with pytest.raises(UnsupportedOnCpu, match="activation gelu"):
        layers.mixture_of_experts(out, x, w13, w2, None, None, weights, ids, "gelu", "vec")


@pytest.mark.parametrize("form", [cache.ATTENTION, cache.INDEX])
def test_cache_rows_come_back_with_fp8_precision_and_touch_nothing_else(form):
    # vLLM hands out pages as strided views of one allocation.
    memory = torch.zeros(3, 2, 4 * form.size + 16, dtype=torch.uint8)
    values = torch.randn(3, form.quantized + form.plain) * tensor([[1e-3], [1.0], [1e3]])
    cache.write(form, memory[:, 1], 4, tensor([9, -1, 2]), values)

    found, stored = cache.read(form, memory[:, 1], 4, tensor([9, 2])), values[[0, 2]]
    assert ((found - stored).norm(dim=1) / stored.norm(dim=1)).max() < 2**-4
    assert memory.any(-1).tolist() == [[False, True], [False, False], [False, True]]
    assert cache.read(form, memory[:, 1], 4, tensor([], dtype=torch.long)).shape == (0, values.shape[1])


def test_the_indexer_chooses_the_best_visible_rows():
    keys, query = tensor([[1.0], [3.0], [2.0], [9.0]]), torch.ones(3, 1, 1)
    chosen = torch.zeros(3, 2, dtype=torch.int32)
    attention.choose_rows(query, torch.ones(3, 1), keys, tensor([0, 1, 3]), chosen)
    assert chosen.tolist() == [[-1, -1], [0, -1], [1, 2]]
