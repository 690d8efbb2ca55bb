from unittest.mock import patch

import pytest
import torch

from tests.support import tiny_minimax as tiny
from tests.support.big_models import as_rank, configure, load, mods, same_bits
from tests.support.simulated_spark import recipe_argv

INDEXER, EMBEDDING = "minimax-m3-indexer", "eagle3-int4-embedding"
# No kernel reads the unpacked shapes, and these checkpoints have no scales for the attention caches.
NOT_WEIGHTS = ("weight_shape", "q_scale", "k_scale", "v_scale", "prob_scale", "_zero_point")


def target_config(folder, config, tensors):
    return configure(recipe_argv("minimax-m3-2x", tiny.write(folder, config, tensors), MAX_MODEL_LEN=4096))


def drafter_config(folder, config, tensors):
    target = tiny.write(folder / "target", *tiny.target())
    drafter = tiny.write(folder / "drafter", config, tensors)
    argv = recipe_argv("minimax-m3-eagle3-2x", target, MAX_MODEL_LEN=4096)
    return configure([word.replace("Sebesky/MiniMax-M3-EAGLE3-RTN-INT4", str(drafter)) for word in argv])


def load_drafter(config):
    return load(config, config.speculative_config.draft_model_config)


def compare_every_parameter(model, tensors, rank, ranks, prefix=""):
    compared = 0
    for name, parameter in model.named_parameters():
        if parameter.numel() and not name.endswith(NOT_WEIGHTS):
            assert same_bits(parameter.data, tiny.share(tensors, name.removeprefix(prefix), rank, ranks)), (
                name
            )
            compared += 1
    return compared


def run_load_hooks(model):
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights

    finalize_model_weights(model.language_model.model.layers[1])


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_every_parameter_of_the_model_equals_its_source(tmp_path, ranks):
    description, tensors = tiny.target()
    with mods(INDEXER):
        config = target_config(tmp_path, description, tensors)
        for rank in range(ranks):
            with as_rank(config, rank, ranks):
                model = load(config)
                run_load_hooks(model)
            assert compare_every_parameter(model, tensors, rank, ranks) == 38


def test_the_projection_emits_what_the_attention_kernel_expects(tmp_path):
    """Marlin needs a GPU, so the int4 product is a plain dequantization here."""
    description, tensors = tiny.target()

    def int4_product(layer, x, bias):
        return x @ tiny.dequantized(layer.weight_packed.data, layer.weight_scale.data).T

    def source(name):
        name = f"{tiny.SPARSE_ATTENTION}.{name}_proj.weight"
        if name in tensors:
            return tensors[name]
        return tiny.dequantized(tensors[f"{name}_packed"], tensors[f"{name}_scale"])

    x = torch.randn(5, tiny.HIDDEN).bfloat16()
    with mods(INDEXER), as_rank(config := target_config(tmp_path, description, tensors), 1, 2):
        projection = load(config).get_submodule(f"{tiny.SPARSE_ATTENTION}.qkv_proj")
        with patch.object(projection.scheme, "apply_weights", int4_product):
            output, bias = projection(x)
    halves = [source(name).chunk(2)[1] for name in ("q", "k", "v", "index_q")]
    torch.testing.assert_close(output, x @ torch.cat([*halves, source("index_k")]).T)
    assert bias is None and output.is_contiguous()


def test_without_the_mod_the_indexer_does_not_load(tmp_path):
    config = target_config(tmp_path, *tiny.target())
    with mods(), as_rank(config, 0, 2), pytest.raises(AssertionError) as failure:
        load(config)
    assert failure.traceback[-1].locals["loaded_shard_id"] in ("index_q", "index_k")


def test_a_missing_indexer_projection_stops_the_load(tmp_path):
    description, tensors = tiny.target()
    del tensors[f"{tiny.SPARSE_ATTENTION}.index_k_proj.weight"]
    with mods(INDEXER), as_rank(config := target_config(tmp_path, description, tensors), 0, 2):
        model = load(config)
        with pytest.raises(ValueError, match=r"layers.1.self_attn.qkv_proj did not get index_k_proj.weight"):
            run_load_hooks(model)


@pytest.mark.parametrize("surprise", ["quantized", "shape"])
def test_an_indexer_in_another_layout_stops_the_load(tmp_path, surprise):
    description, tensors = tiny.target()
    name = f"{tiny.SPARSE_ATTENTION}.index_q_proj"
    weight = tensors.pop(f"{name}.weight")
    tensors |= (
        tiny.packed(name, *weight.shape) if surprise == "quantized" else {f"{name}.weight": weight[:128]}
    )
    config = target_config(tmp_path, description, tensors)
    with (
        mods(INDEXER),
        as_rank(config, 0, 2),
        pytest.raises(ValueError, match="needs an unquantized index_q"),
    ):
        load(config)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_parameter_of_the_drafter_equals_its_source(tmp_path, ranks):
    description, tensors = tiny.drafter()
    with mods(INDEXER, EMBEDDING):
        config = drafter_config(tmp_path, description, tensors)
        for rank in range(ranks):
            with as_rank(config, rank, ranks):
                drafter = load_drafter(config)
            assert compare_every_parameter(drafter, tensors, rank, ranks, "model.") == 21


def test_the_drafter_keeps_and_uses_its_own_embedding(tmp_path):
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import maybe_share_target_embed

    description, tensors = tiny.drafter()
    tokens = torch.tensor([0, 7, tiny.VOCAB - 1])
    with mods(INDEXER, EMBEDDING), as_rank(config := drafter_config(tmp_path, description, tensors), 0, 1):
        target, drafter = load(config), load_drafter(config)
        maybe_share_target_embed(drafter, drafter.model, target.model)
        embedded = drafter.embed_input_ids(tokens)
    table = tiny.dequantized(tensors["embed_tokens.weight_packed"], tensors["embed_tokens.weight_scale"])
    torch.testing.assert_close(embedded, table[tokens])


def test_without_the_mod_the_drafter_does_not_load(tmp_path):
    config = drafter_config(tmp_path, *tiny.drafter())
    with mods(), as_rank(config, 0, 2), pytest.raises(ValueError, match=r"embed_tokens\.weight_"):
        load_drafter(config)


def test_half_an_embedding_stops_the_load(tmp_path):
    description, tensors = tiny.drafter()
    del tensors["embed_tokens.weight_scale"]
    config = drafter_config(tmp_path, description, tensors)
    with mods(EMBEDDING), as_rank(config, 0, 2), pytest.raises(ValueError, match=r"calls for .*weight_scale"):
        load_drafter(config)
