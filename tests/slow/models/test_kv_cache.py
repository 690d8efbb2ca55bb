"""`fit` against the KV cache that the locked vLLM itself makes, in the simulated start for a GB10."""

import json

import pytest

from sparkserve.models.kv_cache import BATCHED_TOKENS
from tests.support.attention_configs import CONFIGS
from tests.support.dry_boot import GIB, boot
from tests.support.serving import Cli
from tests.support.simulated_spark import recipe_node
from tests.support.tiny_deepseek import save_tokenizer

CONTEXT = 100_000
# The simulated start has no stand-in for FlashInfer's expert kernels.
NEEDS = {"compressed": {"kv-cache-dtype": "fp8"}, "linear": {"moe-backend": "triton"}}


@pytest.mark.parametrize(
    ("kind", "asked_of"), [*((kind, "model") for kind in CONFIGS), ("sliding", "recipe")]
)
def test_fit_is_within_two_percent_of_vllm(tmp_path, kind, asked_of):
    """A model is sized as `run` would serve it. This recipe leaves the tokens in a step to vLLM."""
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(CONFIGS[kind]))
    save_tokenizer(model, 512)
    args = {"enforce-eager": True, "max-num-seqs": 4, "max-model-len": CONTEXT}
    args |= NEEDS.get(kind, {})
    args |= {"max-num-batched-tokens": BATCHED_TOKENS} if asked_of == "model" else {}
    (recipe := tmp_path / "r.yaml").write_text(
        json.dumps({"format": 1, "model": {"repo": str(model)}, "args": args})
    )

    ours = Cli(tmp_path).json("fit", model if asked_of == "model" else recipe, "--context", CONTEXT)[
        "kv_bytes"
    ]
    started = boot(recipe_node(str(recipe), tmp_path), tmp_path, dummy_weights=True, prompt_limit=2)

    theirs = started.cache_gib * GIB / started.full_requests
    print(f"\n{kind}, of a {asked_of}: fit {ours:,}, vLLM {theirs:,.0f} ({ours / theirs - 1:+.2%})")
    assert ours == pytest.approx(theirs, rel=0.02)
