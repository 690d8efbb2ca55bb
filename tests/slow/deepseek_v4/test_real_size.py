"""Each recipe booted at the real model's size on a simulated Spark, with tensors that have no data."""

import pytest

from tests.support.deepseek_configs import RECIPES, real_config
from tests.support.deepseek_headers import LAYOUTS, expected_headers, size_of, write_hollow
from tests.support.dry_boot import GIB
from tests.support.hollow_gpu import PROPERTIES
from tests.support.simulated_spark import SimulatedSpark, recipe_node
from tests.support.tiny_deepseek import save_tokenizer

K2 = RECIPES["exl3"]
UNSEEN_GIB = 8
"""Allowed for what the simulation does not count: CUDA's context, kernels, graphs, and vLLM's processes."""


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with SimulatedSpark(tmp_path_factory.mktemp("vllm")) as simulated:
        yield simulated


@pytest.mark.parametrize(
    ("mod", "recipe", "ranks"),
    [("exl3", K2, 1), ("hybrid-iq2", RECIPES["hybrid-iq2"], 1), ("exl3", f"{K2}-2x", 2)],
)
def test_the_recipe_boots_and_its_longest_request_fits(spark, tmp_path, mod, recipe, ranks):
    headers = expected_headers(mod, real_config(mod))
    folder = write_hollow(spark.snapshot(recipe), real_config(mod), headers, shards=17)
    save_tokenizer(folder, 512)
    assert LAYOUTS[mod].check(folder) == []

    boot = spark.boot(recipe_node(recipe, tmp_path), compile_triton=True)

    request_gib = boot.cache_gib / boot.full_requests
    print(
        f"\n{recipe}: model {boot.model_gib:.1f} GiB, activations {boot.peak_gib:.1f}, "
        f"KV cache {boot.cache_gib:.1f}, longest request {request_gib:.1f}; Triton kernels {boot.compiled}"
    )
    stored_gib = sum(size_of(*header) for header in headers.values()) / GIB
    assert boot.model_gib == pytest.approx(stored_gib / ranks, abs=3), "one copy of the weights"
    assert boot.cache_gib - UNSEEN_GIB > request_gib
    assert {name.split(".")[1] for name in boot.launches if name.startswith("flashinfer.")} == {
        "sampling",
        "sparse-mla",
    }, "the modules of the recipes' `warmup`"
    assert any(name.startswith("moe.") for name in boot.captured)
    assert max(boot.compiled.values()) <= PROPERTIES.shared_memory_per_block_optin
