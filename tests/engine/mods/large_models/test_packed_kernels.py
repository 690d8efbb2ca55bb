"""The packed caches' kernels in Triton's interpreter, which has no products in bfloat16."""

from unittest.mock import patch

import pytest
import torch

from sparkserve_mods.packed_kv.errors import PackedCacheError
from sparkserve_mods.packed_kv.formats import KVARN, NVFP4, PAGE

CPU = torch.device("cpu")


def rehearsal_of(cache_type, *sizes):
    from sparkserve_mods.packed_kv.layer import Shape
    from sparkserve_mods.packed_kv.rehearsal import Rehearsal

    return Rehearsal(Shape(cache_type, torch.float16, *sizes), CPU, pages=12)


@pytest.mark.parametrize(
    ("cache_type", "scenario"),
    [
        (NVFP4, "rejected_drafts"),
        (KVARN, "rejected_drafts"),
        (KVARN, "shared_prefix"),
        (KVARN, "preemption"),
        (KVARN, "long_step_into_an_open_tile"),
    ],
)
def test_what_a_scheduler_does(cache_type, scenario):
    from tests.support import cache_scenarios

    assert max(getattr(cache_scenarios, scenario)(rehearsal_of(cache_type, 2, 1, 64))) < 0.01


@pytest.mark.parametrize("cache_type", [NVFP4, KVARN])
def test_sparse_attention_reads_the_chosen_blocks_across_a_pages_end(cache_type):
    from sparkserve_mods.packed_kv.rehearsal import Request

    rehearsal = rehearsal_of(cache_type, 2, 1, 128, 2, 1)
    request = Request(1, rehearsal.tokens(3 * PAGE + 4))
    with (
        patch("sparkserve_mods.packed_kv.kernels.attention.attend"),
        patch("sparkserve_mods.packed_kv.kernels.indexer.choose"),
        patch("sparkserve_mods.packed_kv.kernels.nvfp4._TOKENS", PAGE),
    ):
        rehearsal.forward(*rehearsal.step({request: 3 * PAGE - 2}))  # only to fill the pages, and quickly
    assert rehearsal.run({request: 6}, padding=1) < 0.01


def test_the_check_at_boot_stops_kernels_that_differ_from_the_reference():
    from sparkserve_mods.packed_kv import reference, selftest

    with (
        patch.object(reference, "VALUE_BITS", 3),
        pytest.raises(PackedCacheError, match="off their reference"),
    ):
        selftest.check(rehearsal_of(KVARN, 1, 1, 64).shape, CPU)


def test_nvfp4_stores_ties_zeros_and_extremes_as_the_reference_does():
    from sparkserve_mods.packed_kv.rehearsal import Request

    rehearsal = rehearsal_of(NVFP4, 1, 1, 64)
    ties = torch.tensor(
        [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5]
    )
    for scale in (1, 2**-7, 0.003, 3.25, 448, 5000):
        request = Request(0, rehearsal.tokens(1))
        request.tokens[0, 2] = torch.cat([ties * scale, ties * 0, ties * 2**-14, -ties * scale])
        # A first token's output is its value.
        assert rehearsal.run({request: 1}) < 1e-6
