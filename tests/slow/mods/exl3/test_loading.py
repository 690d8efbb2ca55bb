"""Checkpoints in exllamav3's layout, loaded by the classes that vLLM picks for a GB10."""

import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparkserve_mods.exl3.check import check
from tests.support.exl3_layers import PARTS, random_matrix
from tests.support.exl3_loading import assert_equal_to_stock, load_weights
from tests.support.simulated_spark import SimulatedSpark
from tests.support.tiny_exl3 import SIZES, write_tiny

MTP = '--speculative-config={"method":"mtp","num_speculative_tokens":1}'
DSPARK = '--speculative-config={"method":"dspark","num_speculative_tokens":5}'
DEEPSEEK_V4_FLAGS = ("--kv-cache-dtype=fp8", "--block-size=256", "--tokenizer-mode=deepseek_v4")
ATTENTION = "model.layers.1.self_attn"
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with SimulatedSpark(tmp_path_factory.mktemp("vllm")) as simulated:
        yield simulated


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda kind, **options: write_tiny(kind, tmp_path_factory.mktemp(kind), **options))


@pytest.mark.parametrize("kind", SIZES)
def test_every_weight_is_what_vllm_loads_from_the_dequantized_checkpoint(spark, tiny, kind):
    assert check(tiny(kind).packed) == []
    found = assert_equal_to_stock(spark, tiny(kind))
    assert any(name.endswith("o_proj.weight") for name in found.packed)
    # vLLM builds these two towers without the quantization.
    unpacked = {"gemma4": ["model.vision_tower."], "glm5_next": ["model.visual."]}.get(kind, [])
    assert [re.findall(r"model\.\w+\.|$", warning)[0] for warning in found.warnings] == unpacked
    assert "language_model" not in "".join(found.warnings)


@pytest.mark.parametrize("kind", [kind for kind in SIZES if kind not in ("glm4_moe", "kimi_linear")])
def test_so_is_the_second_ranks_share(spark, tiny, kind):
    sizes = {"moe_intermediate_size": 256} if kind == "gemma4" else {}
    assert_equal_to_stock(spark, tiny(kind, **sizes), rank=1, ranks=2)


def test_ranks_share_an_odd_number_of_blocks_and_one_key_head(spark, tiny):
    model = tiny("qwen3_moe", moe_intermediate_size=384, num_key_value_heads=1)
    whole = load_weights(spark, model.packed).values
    shares = [load_weights(spark, model.packed, rank=rank, ranks=2).values for rank in range(2)]
    for name, axis in (("w13_weight", 2), ("w2_weight", 2)):
        parts = [share[f"{EXPERTS}.routed_experts.{name}"] for share in shares]
        assert [part.shape[axis] for part in parts] == [128, 256]
        torch.testing.assert_close(torch.cat(parts, axis), whole[f"{EXPERTS}.routed_experts.{name}"])
    for share in shares:
        name = f"{ATTENTION}.qkv_proj.weight"
        torch.testing.assert_close(share[name][-128:], whole[name][-128:])


@pytest.mark.parametrize("kind", ["glm4_moe", "deepseek_v3", "qwen3_5_moe"])
@pytest.mark.parametrize("drafter", [False, True])
def test_target_and_mtp_drafter_each_take_their_own(spark, tiny, kind, drafter):
    found = assert_equal_to_stock(spark, tiny(kind, drafter=True), MTP, drafter=drafter)
    assert any("routed_experts" in name for name in found.packed)


@pytest.mark.parametrize("where", [{}, {"rank": 1, "ranks": 2}, {"drafter": True}])
def test_deepseek_v4_loads_with_its_dense_layers_in_exl3_too(spark, tiny, where):
    assert check(tiny("deepseek_v4").packed) == []
    found = assert_equal_to_stock(spark, tiny("deepseek_v4"), *DEEPSEEK_V4_FLAGS, DSPARK, **where)
    assert any(name.endswith("wq_b.weight") for name in found.packed)
    assert "wo_a.slice.0" in found.warnings[0]


def leaving_unquantized(model, *marks):
    def change(tensors):
        for name, tensor in load_file(model.dequantized / "model.safetensors").items():
            if any(mark in name for mark in marks):
                without(name.removesuffix("weight"))(tensors)
                tensors[name] = tensor

    return change


def without(prefix):
    def change(tensors):
        for name in [name for name in tensors if name.startswith(prefix)]:
            del tensors[name]

    return change


@pytest.mark.parametrize(
    ("marks", "packed"),
    [
        (("self_attn", "lm_head"), {"w13_weight", "w2_weight"}),
        (("experts", "k_proj"), {"qkv_proj", "o_proj", "lm_head"}),
        ((ATTENTION, EXPERTS), {"w13_weight", "w2_weight", "qkv_proj", "o_proj", "lm_head"}),
    ],
)
def test_any_part_may_be_unquantized(spark, tiny, tmp_path, marks, packed):
    model = tiny("qwen3_moe")
    found = assert_equal_to_stock(spark, model.changed(tmp_path / "new", leaving_unquantized(model, *marks)))
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in found.packed} == packed


def test_a_tied_head_is_the_checkpoints_own_if_it_has_one(spark, tiny, tmp_path):
    model = tiny("llama")
    own = load_weights(
        spark, model.changed(tmp_path / "own", lambda _: None, tie_word_embeddings=True).packed
    )
    assert torch.equal(
        own.values["lm_head.weight"], load_weights(spark, model.packed).values["lm_head.weight"]
    )
    tied = model.changed(tmp_path / "tied", without("lm_head"), tie_word_embeddings=True)
    assert "lm_head.weight" not in load_weights(spark, tied.packed).values


def test_a_matrix_may_lie_in_two_shards(spark, tiny, tmp_path):
    model = tiny("qwen3_moe").changed(tmp_path / "new", lambda _: None)
    tensors = load_file(model.packed / "model.safetensors")
    scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith(".svh")}
    save_file(scales, model.packed / "scales.safetensors")
    save_file(tensors, model.packed / "rest.safetensors")
    (model.packed / "model.safetensors").unlink()
    assert_equal_to_stock(spark, model)


def putting(name, outputs, inputs):
    matrix = random_matrix(outputs, inputs, 4, "mul1", torch.Generator().manual_seed(0))
    return lambda tensors: tensors.update({f"{name}.{part}": getattr(matrix, part) for part in PARTS})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            without(f"{ATTENTION}.k_proj"),
            f"no tensor was loaded into outputs 320 to 383 of {ATTENTION}.qkv_proj",
        ),
        (without(f"{ATTENTION}.o_proj"), f"outputs 0 to 319 of {ATTENTION}.o_proj"),
        (without(f"{ATTENTION}.v_proj.bias"), f"no tensor was loaded into {ATTENTION}.qkv_proj.bias.v"),
        (without("lm_head"), "no tensor was loaded into lm_head.weight"),
        (without("model.norm"), "no tensor was loaded into model.norm.weight"),
        (without("model.layers.1.mlp.gate.e_score"), "no tensor was loaded into .*e_score_correction_bias"),
        (without(f"{EXPERTS}."), f"it has no experts for {EXPERTS}"),
        (without(f"{EXPERTS}.7."), "it holds 7 gated experts of 384 x 256, and config.json describes 8"),
        (
            putting(f"{ATTENTION}.q_proj", 512, 320),
            "q_proj is 384 x 512, which is larger than the model's layer",
        ),
        (putting(f"{ATTENTION}.q_proj", 256, 320), r"has no place for .*q_proj.weight of shape \[256, 384\]"),
        (putting(f"{ATTENTION}.o_proj", 320, 512), "o_proj is 512 x 384, which is larger"),
        (putting(f"{ATTENTION}.x_proj", 128, 128), "has no place for .*x_proj.weight"),
        (lambda tensors: tensors["lm_head.mul1"].fill_(1), "lm_head.mul1 is 0x1, expected"),
        (lambda tensors: tensors[f"{EXPERTS}.3.up_proj.mul1"].fill_(1), "3.up_proj.mul1 is 0x1, expected"),
    ],
)
def test_nothing_missing_or_misshapen_passes(spark, tiny, tmp_path, change, message):
    with pytest.raises(ValueError, match=f"The exl3 checkpoint cannot be loaded: .*{message}"):
        load_weights(spark, tiny("glm4_moe").changed(tmp_path / "new", change).packed)


@pytest.mark.parametrize("flag", ["--enable-expert-parallel", "--enable-lora", "--load-format=dummy"])
def test_an_option_that_would_bypass_the_loader_is_refused(spark, tiny, flag):
    with pytest.raises(ValueError, match=f"{flag.replace('=', ' ')} is not supported"):
        load_weights(spark, tiny("qwen3_moe").packed, flag)


@pytest.mark.parametrize("flags", [[], ["--quantization=exl3"]])
def test_one_name_serves_every_architecture(spark, tiny, flags):
    assert spark.configure(["vllm", "serve", str(tiny("llama").packed), *flags]).quantization == "exllamav3"
