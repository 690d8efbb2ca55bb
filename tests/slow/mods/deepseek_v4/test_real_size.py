"""The quantized recipes at the real size on a simulated Spark: their memory, and all their kernels."""

import time

import pytest

from sparkserve.plan.sizes import resident_gib
from tests.support.catalogue_configs import RECIPES as CATALOGUE
from tests.support.deepseek_configs import KINDS, RECIPES, mod_of, real_config
from tests.support.deepseek_headers import (
    LAYOUTS,
    expected_headers,
    size_of,
    write_hollow,
    write_hollow_drafter,
)
from tests.support.dry_boot import boot, snapshot
from tests.support.hollow_gpu import FOLDER
from tests.support.simulated_spark import recipe_node
from tests.support.tiny_deepseek import save_tokenizer

K2 = RECIPES["exl3"]
UNSEEN_GIB = 8
"""Allowed for what the simulation does not count: CUDA's context, kernels, graphs, and vLLM's processes."""
UNSEEN_ON_AN_H200_GIB = 3
"""By how much the simulation overrated the KV cache there."""
LIBRARIES = {"cutedsl", "deep_gemm", "flashinfer", "tilelang", "triton"}


def start(mod, recipe, folder, settings=None, **options):
    weights = snapshot(folder, CATALOGUE[recipe].model)
    write_hollow(weights, real_config(mod), expected_headers(mod, real_config(mod)), shards=17)
    save_tokenizer(weights, real_config(mod)["vocab_size"])
    assert LAYOUTS[mod_of(mod)].check(weights) == []
    if drafter := CATALOGUE[recipe].drafter:
        write_hollow_drafter(snapshot(folder, drafter), real_config(mod))
    return boot(recipe_node(recipe, folder, **settings or {}), folder, **options)


@pytest.mark.parametrize(
    ("mod", "recipe", "ranks"),
    [*((kind, recipe, 1) for kind, recipe in KINDS.items()), ("exl3", f"{K2}-2x", 2)],
)
def test_the_recipe_boots_and_its_longest_request_fits(tmp_path, mod, recipe, ranks):
    started = start(mod, recipe, tmp_path)

    request_gib = started.cache_gib / started.full_requests
    print(
        f"\n{recipe}: model {started.model_gib:.1f} GiB, activations {started.peak_gib:.1f}, "
        f"KV cache {started.cache_gib:.1f}, longest request {request_gib:.1f}"
    )
    stored = sum(size_of(*header) for header in expected_headers(mod, real_config(mod)).values())
    assert stored / 1e9 == pytest.approx(CATALOGUE[recipe].model.size_gb, abs=0.7)
    resident = resident_gib(CATALOGUE[recipe])
    assert started.model_gib == pytest.approx(resident / ranks, abs=3), "one copy of the weights"
    assert started.cache_gib - UNSEEN_GIB > request_gib
    assert started.asked["flashinfer"] == ["sampling", "sparse_mla_sm120"], "the recipes' `warmup`"
    assert any(name.startswith("moe.") for name in started.captured)


@pytest.mark.parametrize("mod", RECIPES)
def test_every_kernel_compiles_for_a_gb10_and_fits_it(tmp_path, mod):
    """Any failure of a compiler, or of a launch's checks, stops the start."""
    began = time.monotonic()
    started = start(mod, RECIPES[mod], tmp_path, compilers=True)

    counts = {library: len(variants) for library, variants in sorted(started.asked.items())}
    print(f"\n{RECIPES[mod]}: {counts} in {time.monotonic() - began:.0f} s")
    assert counts.keys() == LIBRARIES
    assert {name.split(".")[0] for name in started.captured} >= LIBRARIES | {"moe"}
    for cache in ("deep-gemm", "triton"):
        cubins = list((FOLDER / "compiled" / cache).rglob("*.cubin"))
        assert cubins and all(b"sm_121" in cubin.read_bytes() for cubin in cubins)


def test_the_hybrids_context_fits_beside_its_drafter_and_six_bit_copies(tmp_path):
    started = start("hybrid-iq2", RECIPES["hybrid-iq2"], tmp_path, {"DENSE_BITS": 6}, prompt_limit=4097)

    assert started.cache_gib - UNSEEN_ON_AN_H200_GIB > started.cache_gib / started.full_requests
