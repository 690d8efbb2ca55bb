"""Tiny models, quantized throughout in exllamav3's layout, in the real engine with compiled CUDA graphs."""

from importlib.util import find_spec

import pytest

from tests.support.exl3_serving import assert_matches_and_notices_mistakes, serve
from tests.support.gpu_engine import engine_environment


def small(recipe):
    recipe["settings"] |= {"GPU_MEMORY_UTILIZATION": 0.03, "MAX_NUM_SEQS": 4}
    recipe["needs_ptx"] = False
    if not find_spec("flashinfer"):  # the packed engine, which has no FlashAttention either
        recipe["args"] |= {"attention-backend": "TRITON_ATTN", "gdn-prefill-backend": "triton"}
    if "ConditionalGeneration" in recipe["model"]["architecture"]:
        recipe["args"]["language-model-only"] = True
    return engine_environment()


@pytest.mark.parametrize(("kind", "codebook"), [("qwen3_moe", "mcg"), ("qwen3_5_moe", "3inst")])
def test_logprobs_match_the_dequantized_model_and_a_planted_mistake_does_not(tmp_path, kind, codebook):
    served = serve(kind, tmp_path, codebook, small)
    assert_matches_and_notices_mistakes(served)
    assert "The dense EXL3 kernels agree with the reference" in served.log
    assert "The MoE kernels agree with the reference" in served.log
    assert "Graph capturing finished" in served.log
    assert "needs these matrices unpacked" not in served.log
