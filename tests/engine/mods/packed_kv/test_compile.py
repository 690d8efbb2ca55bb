"""The packed caches' kernels compile for a GB10, and fit its shared memory."""

import pytest
import torch

from sparkserve_mods.packed_kv.formats import CACHE_TYPES
from sparkserve_mods.packed_kv.kernels import attention, indexer, kvarn, nvfp4
from sparkserve_mods.packed_kv.layer import Shape
from sparkserve_mods.packed_kv.rehearsal import Rehearsal, Request
from tests.support.triton_target import compiling_for

SHARED_BYTES = 99 * 1024


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_a_rank_of_minimax_compiles_for_sm_121(cache_type, monkeypatch):
    for module in (attention, indexer, kvarn, nvfp4):
        monkeypatch.setattr(module, "overlap", lambda _: {"OVERLAP": True, "launch_pdl": True})
    with compiling_for(121) as kernels:
        for blocks in ((16, 1), ()):
            rehearsal = Rehearsal(Shape(cache_type, torch.bfloat16, 32, 2, 128, *blocks), torch.device("cpu"))
            request = Request(0, rehearsal.tokens(305))
            for new in (300, 4, 1):
                rehearsal.forward(*rehearsal.step({request: new}))

    assert {kernel.name for kernel in kernels} == {"_write", "_score", "_pick", "_attend", "_merge"}
    for kernel in kernels:
        assert ".target sm_121" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES, kernel.name
