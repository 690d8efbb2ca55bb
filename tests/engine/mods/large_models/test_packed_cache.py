"""What vLLM allocates for MiniMax-M3's whole depth with each cache, and what the mods refuse."""

import pytest

from sparkserve_mods.packed_kv.errors import PackedCacheError
from tests.support import tiny_minimax as tiny
from tests.support.big_models import as_rank, attention_builders, configure, mods
from tests.support.simulated_spark import recipe_argv

MODS = ("minimax-m3-indexer", "eagle3-int4-embedding", "packed-kv", "minimax-m3-packed-kv")
MEMORY = 5 * 2**30
HEADS = {"num_attention_heads": 64, "max_position_embeddings": 2**19}


def command(recipe, folder, layers, **changes):
    """The published heads, around narrow weights that are never loaded."""
    (target, _), (drafter, _) = tiny.target(), tiny.drafter()
    target["text_config"] |= HEADS | changes | {"num_key_value_heads": 4, "index_n_heads": 4}
    target["text_config"] |= {
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * (layers - 3),
        "mlp_layer_types": ["dense"] * layers,
    }
    drafter = tiny.write(folder / "drafter", drafter | HEADS | {"num_key_value_heads": 64}, {})
    argv = recipe_argv(recipe, tiny.write(folder / "target", target, {}))
    return [word.replace("Sebesky/MiniMax-M3-EAGLE3-RTN-INT4", str(drafter)) for word in argv]


def allocate(argv):
    """On the first of two ranks: a token's bytes, the bytes beside the pages, and the context in MEMORY."""
    from vllm.model_executor.model_loader import get_model_loader

    with mods(*MODS), as_rank(config := configure(argv), 0, 2):
        loader = get_model_loader(config.load_config)
        loader.create_model(config, config.model_config)
        if config.speculative_config:
            loader.create_model(config, config.speculative_config.draft_model_config)
        layers = config.compilation_config.static_forward_context.values()
        packed = [each.impl.layer for each in layers if hasattr(getattr(each, "impl", None), "layer")]
        tails = sum(each.tails.nbytes for each in packed if each.tails is not None)
        builders = attention_builders(config, MEMORY - tails)
    block = sum(each.kv_cache_spec.page_size_bytes * len(each.layer_names) for _, each in builders)
    return block / 128, tails, config.model_config.max_model_len


@pytest.mark.parametrize(
    ("recipe", "in_fp8", "expected", "expected_fp8", "gain"),
    [
        ("minimax-m3-nvfp4-2x", "minimax-m3-eagle3-2x", (25_992, 0, 206_336), (46_208, 0, 115_968), 1.5),
        ("minimax-m3-kvarn-2x", "minimax-m3-2x", (17_544, 15 * 2**20, 304_896), (38_016, 0, 141_056), 2),
    ],
)
def test_the_context_grows_with_everything_counted(tmp_path, recipe, in_fp8, expected, expected_fp8, gain):
    packed, fp8 = (allocate(command(name, tmp_path, 60)) for name in (recipe, in_fp8))
    assert (packed, fp8) == (expected, expected_fp8)
    assert packed[2] >= gain * fp8[2]


@pytest.mark.parametrize(
    ("flags", "changes", "fix"),
    [
        (["--block-size", "256"], {}, "set --block-size to 128"),
        (["--prefix-match-unit", "16"], {}, "remove --prefix-match-unit"),
        (["--attention-config", '{"indexer_kv_dtype": "fp8"}'], {}, "set indexer_kv_dtype to nvfp4"),
        ([], {"index_local_blocks": 0}, "a local block among them"),
        ([], {"max_position_embeddings": 2**20 + 1}, "set MAX_MODEL_LEN to at most 1048576"),
    ],
)
def test_what_the_kernels_cannot_serve_is_refused_before_the_load(tmp_path, flags, changes, fix):
    with pytest.raises(PackedCacheError, match=f"^packed-kv: kvarn_k4v2_g128 cannot be served: .*{fix}"):
        allocate(command("minimax-m3-kvarn-2x", tmp_path, 4, **changes) + flags)
