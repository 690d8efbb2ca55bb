"""Rank slices, mixed rates, a vision tower and DeepSeek's own drafter, through a Spark's model classes."""

import json
import re

import pytest
import torch

from sparkserve_mods.exl3.layout import check
from sparkserve_mods.moe.exl3 import MixedExl3Experts
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts
from sparkserve_mods.moe.tensors import tensors_of
from tests.support.deepseek_configs import KINDS, MIXED, PRUNED, VISION, tiny_config
from tests.support.simulated_spark import recipe_argv
from tests.support.tiny_deepseek import generate, generate_drafter

TWO_RANKS = ["--tensor-parallel-size", "2", "--nnodes", "2"]


def command(kind, checkpoint, folder, *extra):
    """The recipe's, with the tiny sizes in place of those that it overrides."""
    argv = recipe_argv(KINDS[kind], checkpoint.save(folder), MAX_MODEL_LEN=2048)
    if "--hf-overrides" in argv:
        at = argv.index("--hf-overrides") + 1
        argv[at] = json.dumps({key: tiny_config(kind)[key] for key in json.loads(argv[at])})
    return [*argv, *extra]


def with_drafter(folder, drafter):
    argv = command("hybrid-iq2", generate("hybrid-iq2"), folder / "target")
    at = argv.index("--speculative-config") + 1
    argv[at] = json.dumps(json.loads(argv[at]) | {"model": str(drafter.save(folder / "drafter"))})
    return argv


def assert_experts_equal(loaded, checkpoint, drafter, rank, ranks):
    """Compares the matrices that the loaded experts stand for with this rank's share of the checkpoint's."""
    layers = {key: each for key, each in checkpoint.experts.items() if key.startswith("mtp.") == drafter}
    assert len(layers) == (3 if drafter else 4)
    for prefix, source in layers.items():
        stem = f"model.layers.{prefix.split('.')[1]}.ffn.experts.routed_experts."
        own = {name.split(stem)[1]: value for name, value in loaded.parameters.items() if stem in name}
        own = {field: own[field] for field in tensors_of(source)}
        mixed = {"rates": source.rates, "codebook": "mcg"} if isinstance(source, MixedExl3Experts) else {}
        experts = type(source)(**own, **mixed)
        stored = (drafter and checkpoint.kept) or range(source.count)
        assert experts.count == len(stored)
        for number, expert in enumerate(stored):
            for found, whole, axis in zip(
                experts.dequantize(number), source.dequantize(expert), (0, 0, 1), strict=True
            ):
                torch.testing.assert_close(found, whole.chunk(ranks, axis)[rank], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("kind", [PRUNED, MIXED])
def test_slices_and_mixed_rates_land_in_place(spark, tmp_path, kind, rank, ranks):
    checkpoint = generate(kind)
    argv = command(kind, checkpoint, tmp_path, *(TWO_RANKS if ranks == 2 else []))
    assert check(tmp_path) == []
    target, drafter = (spark.load(argv, drafter=which, rank=rank) for which in (False, True))

    assert target.warnings == drafter.warnings == []
    assert_experts_equal(target, checkpoint, False, rank, ranks)
    assert_experts_equal(drafter, checkpoint, True, rank, ranks)
    rows = checkpoint.kept or slice(None)
    for parameter, name in (("weight", "weight"), ("e_score_correction_bias", "bias")):
        gate = drafter.parameters[f"model.layers.1.ffn.gate.{parameter}"]
        assert torch.equal(gate, checkpoint.tensors[f"mtp.1.ffn.gate.{name}"][rows])
    # In the mixed checkpoint, other shards hold stale copies of these.
    assert torch.equal(target.parameters["model.norm.weight"], checkpoint.tensors["norm.weight"])
    assert torch.equal(
        drafter.parameters["model.main_norm.weight"], checkpoint.tensors["mtp.0.main_norm.weight"]
    )


@pytest.mark.parametrize(
    "name", ["layers.2.ffn.experts.5.w3.rank2.suh", "layers.0.ffn.experts.11.w2.rank0.svh"]
)
def test_a_slice_whose_copy_of_the_scales_differs_stops_the_load(spark, tmp_path, name):
    checkpoint = generate(PRUNED)
    checkpoint.tensors[name] = -checkpoint.tensors[name]
    with pytest.raises(ValueError, match=r"\.rank\d\.s[uv]h differs from") as raised:
        spark.load(command(PRUNED, checkpoint, tmp_path))
    assert name in str(raised.value)


def test_a_missing_plan_stops_the_load_before_the_target_is_read(spark, tmp_path):
    checkpoint = generate(PRUNED)
    checkpoint.plan = None
    with pytest.raises(ValueError, match=re.escape("has 0 files named REAP_K*_PLAN.json")):
        spark.load(command(PRUNED, checkpoint, tmp_path))


def test_the_hybrid_takes_its_drafter_from_a_part_of_deepseeks_checkpoint(spark, tmp_path):
    checkpoint = generate_drafter()
    loaded = spark.load(with_drafter(tmp_path, checkpoint), drafter=True)

    assert loaded.warnings == []
    assert isinstance(checkpoint.experts["mtp.0."], Mxfp4Experts)
    assert_experts_equal(loaded, checkpoint, True, 0, 1)
    for parameter, name in (("weight", "weight"), ("weight_scale_inv", "scale")):
        wo_a = loaded.parameters[f"model.layers.2.attn.wo_a.{parameter}"]
        assert torch.equal(wo_a.float(), checkpoint.tensors[f"mtp.2.attn.wo_a.{name}"].float())


def test_a_fault_in_a_separate_drafter_stops_the_load_before_the_target_is_read(spark, tmp_path):
    checkpoint = generate_drafter()
    del checkpoint.tensors["mtp.1.ffn.experts.3.w2.scale"]
    with pytest.raises(ValueError, match=re.escape("mtp.1.ffn.experts.3.w2.scale is missing")):
        spark.load(with_drafter(tmp_path, checkpoint))


def test_the_vision_tower_loads_whole_where_only_the_overrides_describe_it(spark, tmp_path):
    checkpoint = generate(VISION)
    checkpoint.config = {key: value for key, value in checkpoint.config.items() if "vision" not in key}
    argv = command(VISION, checkpoint, tmp_path)
    target, drafter = (spark.load(argv, drafter=which) for which in (False, True))

    assert "vllm.models.deepseek_v4.common.vl_model.DeepseekV4ForConditionalGeneration" in target.classes
    assert target.warnings == drafter.warnings == check(tmp_path) == []
    assert_experts_equal(target, checkpoint, False, 0, 1)
    tower = [name for name in checkpoint.tensors if name.startswith(("vision.", "aligner.", "image_"))]
    assert len(tower) == 27
    for name in tower:
        assert torch.equal(target.parameters[name].float(), checkpoint.tensors[name].float()), name
    for loaded, parameter, name in (
        (target, "language_model.model.layers.0", "layers.0"),
        (drafter, "model.layers.2", "mtp.2"),
    ):
        bias = loaded.parameters[f"{parameter}.ffn.gate.bias_vl"]
        assert torch.equal(bias, checkpoint.tensors[f"{name}.ffn.gate.bias_vl"])


@pytest.mark.parametrize("name", ["vision.blocks.1.attn.wo.bias", "image_pad", "layers.0.ffn.gate.bias_vl"])
def test_a_missing_vision_tensor_stops_the_header_check_and_the_load(spark, tmp_path, name):
    checkpoint = generate(VISION)
    del checkpoint.tensors[name]
    argv = command(VISION, checkpoint, tmp_path)
    assert check(tmp_path) == [f"{name} is missing"]
    with pytest.raises(ValueError, match=re.escape(f"{name} is missing")):
        spark.load(argv)
