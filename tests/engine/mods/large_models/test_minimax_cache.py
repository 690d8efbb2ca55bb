"""vLLM's own plan of MiniMax-M3's KV cache, which the dense layers, the sparse ones and the drafter share."""

import pytest

from tests.support import tiny_minimax as tiny
from tests.support.big_models import as_rank, attention_builders, configure, load, mods
from tests.support.simulated_spark import recipe_argv

RECIPES = ["minimax-m3-2x", "minimax-m3-eagle3-2x"]


def command(recipe, folder):
    argv = recipe_argv(recipe, tiny.write(folder / "target", *tiny.target()))
    drafter = tiny.write(folder / "drafter", *tiny.drafter())
    return [word.replace("Sebesky/MiniMax-M3-EAGLE3-RTN-INT4", str(drafter)) for word in argv]


def plan_cache(argv, memory=2**26):
    """The context length, and each attention backend with the size of its pages."""
    with mods("minimax-m3-indexer", "eagle3-int4-embedding"), as_rank(config := configure(argv), 0, 2):
        load(config)
        if config.speculative_config:
            load(config, config.speculative_config.draft_model_config)
        builders = attention_builders(config, memory)
    pages = {(name, builder.kv_cache_spec.block_size) for name, builder in builders}
    return config.model_config.max_model_len, pages


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_backend_takes_the_sparse_layers_pages(tmp_path, recipe):
    _, pages = plan_cache(command(recipe, tmp_path))
    assert pages == {("TRITON_ATTN", 128), ("MINIMAX_M3_SPARSE", 128), ("MINIMAX_M3_SPARSE_INDEXER", 128)}


def test_the_backend_that_vllm_would_choose_does_not(tmp_path):
    argv = command(RECIPES[0], tmp_path)
    position = argv.index("--attention-backend")
    with pytest.raises(ValueError, match=r"No common block size for 128 \(FLASHINFER"):
        plan_cache(argv[:position] + argv[position + 2 :])


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_context_shrinks_to_what_the_memory_holds(tmp_path, recipe):
    argv = command(recipe, tmp_path)
    assert 0 < plan_cache(argv, memory=2**20)[0] < plan_cache(argv)[0] == 4096
