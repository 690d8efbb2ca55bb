"""The shipped recipes on a simulated Spark, and the tiny checkpoints through the model classes it uses."""

import json
import re
from copy import deepcopy

import pytest
import torch
from transformers import DeepseekV4Config

from sparkserve.recipes.catalogue import find_recipe, load_recipe
from tests.support.deepseek_configs import RECIPES, native_config, real_config
from tests.support.deepseek_headers import LAYOUTS
from tests.support.simulated_spark import recipe_argv
from tests.support.tiny_deepseek import generate, save_tokenizer

K2 = RECIPES["exl3"]
TRELLIS = "model.layers.2.mlp.experts.5.up_proj.trellis"


@pytest.mark.parametrize(
    ("recipe", "settings", "config", "quantization", "ranks", "draft_tokens"),
    [
        (K2, {}, real_config("exl3"), "exl3", 1, 5),
        (K2, {"DSPARK_TOKENS": 3, "MAX_NUM_SEQS": 7}, real_config("exl3"), "exl3", 1, 3),
        (K2, {"DSPARK_TOKENS": 0, "DEFAULT_THINKING": "off"}, real_config("exl3"), "exl3", 1, 0),
        (f"{K2}-v0", {}, real_config("exl3"), "exl3", 1, 5),
        (f"{K2}-2x", {}, real_config("exl3"), "exl3", 2, 5),
        (
            RECIPES["hybrid-iq2"],
            {"DSPARK_TOKENS": 0},
            real_config("hybrid-iq2"),
            "deepseek_v4_hybrid_iq2",
            1,
            0,
        ),
        ("deepseek-v4-flash-2x", {}, native_config(), "deepseek_v4_fp8", 2, 5),
    ],
)
def test_vllm_builds_each_recipes_configuration(
    spark, tmp_path, recipe, settings, config, quantization, ranks, draft_tokens
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_tokenizer(tmp_path, 512)
    argv = recipe_argv(recipe, tmp_path, **settings)
    engine = spark.configure(argv)

    assert (engine.quantization, engine.ranks, engine.draft_tokens) == (quantization, ranks, draft_tokens)
    fullest_step = int(argv[argv.index("--max-num-seqs") + 1]) * (draft_tokens + 1)
    assert fullest_step in engine.graph_sizes
    if draft_tokens:
        assert engine.draft_revision == load_recipe(find_recipe(recipe, tmp_path)).recipe.model.revision


def command(mod, checkpoint, folder, *extra):
    settings = {"MAX_MODEL_LEN": 2048} | ({} if mod == "exl3" else {"DSPARK_TOKENS": 0})
    return [*recipe_argv(RECIPES[mod], checkpoint.save(folder), **settings), *extra]


def expected_parameters(checkpoint, drafter, rank, ranks):
    """Every parameter of a rank, worked out from the checkpoint without vLLM or the mods."""
    parts = {}
    for name, tensor in checkpoint.tensors.items():
        if ".experts." in name or name.startswith("mtp.") != drafter:
            continue
        if re.search(r"^(embed|head)\.|attn\.(wq_b|wo_a|attn_sink)|shared_experts\.w[13]", name):
            tensor = tensor.chunk(ranks, 0)[rank]
        elif re.search(r"wo_b|shared_experts\.w2", name):
            tensor = tensor.chunk(ranks, 1)[rank]
        for parameter, order in parameter_names(name):
            parts.setdefault(parameter, {})[order] = tensor.float()
    expected = {name: torch.cat([part[key] for key in sorted(part)]) for name, part in parts.items()}
    for prefix, experts in checkpoint.experts.items():
        if prefix.startswith("mtp.") == drafter:
            layer = f"model.layers.{prefix.split('.')[1]}.ffn.experts.routed_experts."
            for field, tensor in vars(experts).items():
                expected[layer + field] = expert_share(field, tensor, rank, ranks).float()
    return expected


def parameter_names(name):
    """The parameters that a tensor goes into, each with its place among the tensors fused there."""
    name = re.sub(r"\.scale$", ".weight_scale_inv", name)
    if match := re.fullmatch(r"mtp\.(\d)\.attn\.wkv\.(.*)", name):
        yield f"model.context_wkv_proj.{match[2]}", int(match[1])
    name = re.sub(r"^mtp\.\d\.(?=main_|norm|hc_head|markov|confidence)", "", name).replace("mtp.", "layers.")
    name = "lm_head.weight" if name == "head.weight" else f"model.{name}"
    for old, new, order in (
        ("embed.", "embed_tokens.", 0),
        ("gate.bias", "gate.e_score_correction_bias", 0),
        ("attn.wq_a", "attn.fused_wqa_wkv", 0),
        ("attn.wkv", "attn.fused_wqa_wkv", 1),
        ("compressor.wkv", "compressor.fused_wkv_wgate", 0),
        ("compressor.wgate", "compressor.fused_wkv_wgate", 1),
        ("experts.w1", "experts.gate_up_proj", 0),
        ("experts.w3", "experts.gate_up_proj", 1),
        ("experts.w2", "experts.down_proj", 0),
        ("", "", 0),
    ):
        if old in name:
            yield name.replace(old, new), order
            return


def expert_share(field, tensor, rank, ranks):
    if field.startswith("w13_iq2xxs"):
        return torch.cat([half.chunk(ranks, 1)[rank] for half in tensor.chunk(2, 1)], 1)
    if field in ("w13_suh", "w2_svh"):
        return tensor
    return tensor.chunk(ranks, {"w13_trellis": 3, "w2_trellis": 1, "w2_suh": 1}.get(field, 2))[rank]


@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize(("mod", "drafter"), [("exl3", False), ("exl3", True), ("hybrid-iq2", False)])
def test_every_parameter_equals_its_source(spark, tmp_path, mod, drafter, rank, ranks):
    checkpoint = generate(mod)
    cluster = ["--tensor-parallel-size", "2", "--nnodes", "2"] if ranks == 2 else []
    loaded = spark.load(command(mod, checkpoint, tmp_path, *cluster), drafter=drafter, rank=rank)

    stock = "dspark.DSparkDeepseekV4ForCausalLM" if drafter else "model.DeepseekV4ForCausalLM"
    assert f"vllm.models.deepseek_v4.nvidia.{stock}" in loaded.classes
    assert loaded.attention == "DeepseekV4FlashInferSM120Attention"
    assert loaded.warnings == []
    assert LAYOUTS[mod].check(tmp_path) == []
    expected = expected_parameters(checkpoint, drafter, rank, ranks)
    from_the_target = {"model.embed_tokens.weight", "lm_head.weight"} if drafter else set()
    assert loaded.parameters.keys() - from_the_target == expected.keys()
    for name, source in expected.items():
        parameter = loaded.parameters[name].float()
        if name.endswith("attn_sink"):
            assert parameter[len(source) :].isneginf().all()
            parameter = parameter[: len(source)]
        assert torch.equal(parameter, source), name
    wo_a = loaded.parameters["model.layers.0.attn.wo_a.weight"]
    assert wo_a.dtype == (torch.float8_e4m3fn if mod == "exl3" else torch.bfloat16)


def remove(_):
    return None


FAULTS = [
    ("exl3", TRELLIS, remove, "is missing"),
    ("exl3", "model.layers.0.mlp.experts.7.down_proj.mcg", remove, "is missing"),
    ("exl3", "layers.1.ffn_norm.weight", remove, "is missing"),
    ("exl3", "layers.3.attn.wkv.scale", remove, "is missing"),
    ("exl3", TRELLIS, lambda tensor: tensor.transpose(0, 1), "it is transposed"),
    ("exl3", TRELLIS, lambda tensor: tensor.new_zeros(16, 32, 144), "the rate is 9 bits"),
    ("exl3", TRELLIS, lambda tensor: tensor.half(), "has dtype F16, expected I16"),
    ("exl3", "model.layers.2.mlp.experts.8.up_proj.suh", lambda _: torch.ones(256).half(), "has no place"),
    ("exl3", "model.layers.2.mlp.experts.0.up_proj.mul1", lambda _: torch.ones(1).int(), "has no place"),
    ("exl3", "mtp.1.mlp.experts.3.gate_proj.svh", remove, "is missing"),
    ("exl3", "mtp.0.main_norm.weight", remove, "is missing"),
    ("exl3", "mtp.2.ffn.experts.0.w1.weight", lambda _: torch.ones(2), "has no place"),
    ("hybrid-iq2", "model.layers.3.mlp.experts.w2_q2k_dmin", remove, "is missing"),
    ("hybrid-iq2", "model.layers.1.mlp.experts.w13_iq2xxs_qs", lambda tensor: tensor[:7], "has shape [7,"),
    ("hybrid-iq2", "norm.weight", remove, "is missing"),
    ("hybrid-iq2", "layers.0.attn.wo_a.weight", lambda tensor: tensor.to(torch.float8_e4m3fn), "has dtype"),
]


def damaged(mod, name, change):
    checkpoint = generate(mod)
    if (tensor := change(checkpoint.tensors.pop(name, None))) is not None:
        checkpoint.tensors[name] = tensor
    return checkpoint


@pytest.mark.parametrize(("mod", "name", "change", "reason"), FAULTS)
def test_a_fault_stops_the_header_check_and_the_load(spark, tmp_path, mod, name, change, reason):
    argv = command(mod, damaged(mod, name, change), tmp_path)
    message = f"{re.escape(name)} .*{re.escape(reason)}"
    [problem] = LAYOUTS[mod].check(tmp_path)
    assert re.match(message, problem)
    with pytest.raises(ValueError, match=message):
        spark.load(argv, drafter=name.startswith("mtp."))


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("model.layers.1.mlp.experts.2.up_proj.mcg", lambda tensor: tensor + 1, "is 0xcbac1fee"),
        ("layers.0.ffn.gate.tid2eid", lambda tensor: tensor + 1, "routes tokens to experts outside 0 to 7"),
        ("layers.0.attn.wq_a.scale", lambda tensor: tensor.float() * 1.1, "holds scales that are not powers"),
    ],
)
def test_a_wrong_value_stops_the_load(spark, tmp_path, name, change, reason):
    with pytest.raises(ValueError, match=re.escape(f"{name} {reason}")):
        spark.load(command("exl3", damaged("exl3", name, change), tmp_path))


@pytest.mark.parametrize("mod", RECIPES)
def test_a_truncated_shard_is_named(spark, tmp_path, mod):
    argv = command(mod, generate(mod), tmp_path)
    shard = tmp_path / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1000])
    [problem] = LAYOUTS[mod].check(tmp_path)
    assert f"{shard.name} is truncated" in problem
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        spark.load(argv)


def test_a_checkpoint_without_its_drafter_serves_only_without_speculation(spark, tmp_path):
    checkpoint = generate("exl3")
    checkpoint.tensors = {name: value for name, value in checkpoint.tensors.items() if name[:4] != "mtp."}
    with pytest.raises(ValueError, match="no drafter; set DSPARK_TOKENS=0"):
        spark.load(command("exl3", checkpoint, tmp_path))
    assert spark.load(recipe_argv(K2, tmp_path, MAX_MODEL_LEN=2048, DSPARK_TOKENS=0)).warnings == []


@pytest.mark.parametrize("drafter", [False, True])
def test_a_config_rewritten_by_transformers_loads(spark, tmp_path, drafter):
    """The quantizer of the K2 checkpoints saves Transformers' keys beside DeepSeek's own."""
    checkpoint = generate("exl3")
    rewritten = DeepseekV4Config(**deepcopy(checkpoint.config)).to_dict()
    assert {"mlp_layer_types", "layer_types", "rope_parameters"} <= rewritten.keys()
    checkpoint.config |= rewritten
    loaded = spark.load(command("exl3", checkpoint, tmp_path), drafter=drafter)
    assert LAYOUTS["exl3"].check(tmp_path) == []
    assert loaded.parameters.keys() >= expected_parameters(checkpoint, drafter, 0, 1).keys()


@pytest.mark.parametrize("prefix", ["layers.", "mtp."])
def test_a_harmless_extra_only_warns(spark, tmp_path, prefix):
    name = f"{prefix}0.attn.calibration_error"
    argv = command("exl3", damaged("exl3", name, lambda _: torch.ones(1)), tmp_path)
    assert LAYOUTS["exl3"].check(tmp_path) == []
    [warning] = spark.load(argv, drafter=prefix == "mtp.").warnings
    assert name in warning


@pytest.mark.parametrize(("mod", "dtype"), [("exl3", torch.float32), ("hybrid-iq2", torch.float8_e8m0fnu)])
def test_scales_load_exactly_from_either_dtype(spark, tmp_path, mod, dtype):
    checkpoint = damaged(mod, "layers.0.attn.wo_b.scale", lambda tensor: tensor.to(dtype))
    scales = spark.load(command(mod, checkpoint, tmp_path)).parameters[
        "model.layers.0.attn.wo_b.weight_scale_inv"
    ]
    assert torch.equal(scales.float(), checkpoint.tensors["layers.0.attn.wo_b.scale"].float())


@pytest.mark.parametrize(
    ("mod", "flags", "reason"),
    [
        ("exl3", ["--enable-expert-parallel"], "--enable-expert-parallel is not supported"),
        (
            "exl3",
            ["--tensor-parallel-size", "2", "--nnodes", "2", "--enable-dbo"],
            "--enable-dbo is not supported",
        ),
        ("exl3", ["--cpu-offload-gb", "1"], "--cpu-offload-gb is not supported"),
        ("exl3", ["--tensor-parallel-size", "4", "--nnodes", "4"], "do not split over 4 ranks"),
        ("exl3", ["--speculative-config", '{"method":"mtp","num_speculative_tokens":1}'], "is DSpark"),
        ("hybrid-iq2", ["--speculative-config", '{"method":"mtp","num_speculative_tokens":1}'], "no usable"),
    ],
)
def test_an_unsupported_option_is_refused_before_the_weights_are_read(spark, tmp_path, mod, flags, reason):
    argv = command(mod, generate(mod), tmp_path, *flags)
    with pytest.raises(ValueError, match=reason):
        spark.load(argv)
