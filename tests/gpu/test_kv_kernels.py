"""The packed caches' kernels against their reference, at MiniMax-M3's shapes and at others."""

from itertools import product

import pytest
import torch

from sparkserve_mods.packed_kv import selftest
from sparkserve_mods.packed_kv.formats import CACHE_TYPES, PAGE
from sparkserve_mods.packed_kv.kernels import kvarn, nvfp4
from sparkserve_mods.packed_kv.kernels.indexer import MAX_LENGTH
from sparkserve_mods.packed_kv.layer import Shape
from sparkserve_mods.packed_kv.rehearsal import Rehearsal, Request
from tests.support.cache_scenarios import SCENARIOS

GPU = torch.device("cuda")
HEADS = {
    "sparse": (torch.bfloat16, 32, 2, 128, 16, 1),
    "dense": (torch.bfloat16, 32, 2, 128),
    "drafter": (torch.bfloat16, 32, 32, 128),
    "small": (torch.float16, 9, 3, 64),
}
TOLERANCE = 0.015


@pytest.fixture(params=product(CACHE_TYPES, HEADS), ids="-".join)
def shape(request):
    return Shape(request.param[0], *HEADS[request.param[1]])


def test_the_check_at_boot_passes(shape):
    print(shape, error := selftest.check(shape, GPU))
    assert error < TOLERANCE


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_what_a_scheduler_does(shape, scenario):
    assert max(scenario(Rehearsal(shape, GPU))) < TOLERANCE


def test_more_requests_than_one_search_covers(shape):
    rehearsal = Rehearsal(shape, GPU, pages=140, seats=140)
    requests = [Request(seat, rehearsal.tokens(4)) for seat in range(140)]
    assert rehearsal.run({each: 1 + each.seat % 4 for each in reversed(requests)}, padding=3) < TOLERANCE


@pytest.mark.parametrize("blocks", [1025, 1026, 2100, MAX_LENGTH // PAGE])
@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("sparse", [True, False], ids=["sparse", "dense"])
def test_long_contexts_through_a_graph(sparse, cache_type, blocks):
    """The graph is captured on a short step. The indexer changes its width after 1025 blocks."""
    shape = Shape(cache_type, torch.bfloat16, 2, 1, 128, *((16, 1) if sparse else ()))
    rehearsal, earlier = Rehearsal(shape, GPU, pages=blocks), blocks * PAGE - 6
    request = Request(1, torch.randn(earlier + 4, sum(rehearsal.widths), 128, dtype=shape.dtype, device=GPU))
    whole, _ = rehearsal.step({request: earlier})
    _, keys, values, _, index_keys = request.tokens.split(rehearsal.widths, 1)
    nvfp4.write(whole, rehearsal.index_cache, index_keys)
    if rehearsal.layer.tails is None:
        nvfp4.write(whole, rehearsal.cache, keys, values)
    else:
        kvarn.write(whole, rehearsal.cache, rehearsal.layer.tails, keys, values, seal=True, keep=True)
    step, batch = rehearsal.step({request: 4})
    slots = step.slots.clone()
    step.slots.fill_(-1)
    step.lengths.fill_(4)
    rehearsal.forward(step, batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs, chosen = rehearsal.forward(step, batch)
    step.slots.copy_(slots)
    step.lengths.fill_(request.computed)
    graph.replay()
    assert rehearsal.error(request, outputs, chosen) < selftest.TOLERANCE
