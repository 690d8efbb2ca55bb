"""The check that runs before vLLM starts. Faults in single tensors are in tests/engine/deepseek_v4."""

import json
import subprocess
import sys

import pytest

from sparkserve.weights.headers import CheckpointError
from sparkserve_mods.deepseek_v4.dimensions import read_dimensions
from sparkserve_mods.deepseek_v4.layout import RELEASED, drafter_tensors, target_tensors
from sparkserve_mods.deepseek_v4.pruning import choose_experts
from sparkserve_mods.exl3.layout import FORMAT, check
from tests.support.deepseek_configs import MODS, PRUNED, VISION, real_config, tiny_config
from tests.support.deepseek_headers import LAYOUTS, expected_headers, size_of, write_hollow

CONFIG = tiny_config("exl3")
HEADERS = expected_headers("exl3", CONFIG)


def test_the_table_adds_up_to_the_published_size():
    headers = expected_headers("exl3", real_config("exl3"))
    assert sum(".experts." in name for name in headers) == 46 * 256 * 3 * 4
    assert sum(size_of(*header) for header in headers.values()) / 2**30 == pytest.approx(78.2, abs=0.1)


@pytest.mark.parametrize("mod", MODS)
def test_each_mod_takes_its_own_format_only(tmp_path, mod):
    write_hollow(tmp_path, tiny_config(mod), expected_headers(mod, tiny_config(mod)))
    for name, layout in LAYOUTS.items():
        found = tiny_config(mod)["quantization_config"]["quant_method"]
        refusal = f"config.json has quant_method {found!r}, and this mod loads {layout.FORMAT.quant_method!r}"
        assert layout.check(tmp_path) == ([] if name == mod else [refusal])


def test_it_imports_neither_torch_nor_vllm():
    script = (
        "import sys, sparkserve_mods.exl3.layout, sparkserve_mods.hybrid_iq2.layout;"
        "sys.exit(bool({'torch', 'vllm', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_config_saved_by_transformers_reads_the_same(tmp_path):
    config = {
        key: value for key, value in CONFIG.items() if key not in ("compress_ratios", "num_hash_layers")
    }
    config["layer_types"] = [
        *["sliding_attention"] * 2,
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ]
    config["mlp_layer_types"] = ["hash_moe", "hash_moe", "moe", "moe"]
    assert check(write_hollow(tmp_path, config, HEADERS)) == []


def test_a_config_with_a_byte_order_mark_and_crlf_reads_the_same(tmp_path):
    write_hollow(tmp_path, CONFIG, HEADERS)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=1), "utf-8-sig", newline="\r\n")
    assert check(tmp_path) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"vision_n_layers": 32}, "has no vision_dim"),
        ({"vision_n_layers": 10**9}, "the limit is 1,000"),
        ({"hybrid_tr3_tail": {"tp": 8}}, "tp = 8 in hybrid_tr3_tail"),
        ({"hybrid_tr3_tail": "exl3-trellis"}, "tp = None"),
        ({"hidden_size": "256"}, "hidden_size = '256', expected a whole number"),
        ({"moe_intermediate_size": 384}, "expected a multiple of 256"),
        ({"o_groups": 0}, "o_groups = 0"),
        ({"n_routed_experts": 10**9}, "the limit is 100,000"),
        ({"compress_ratios": [0, 0]}, "a list of at least 4 entries"),
        ({"compress_ratios": [0, 0, 4, [8]]}, "[8] in compress_ratios"),
        ({"dspark_markov_rank": None}, "dspark_markov_rank = None"),
        ({"quantization_config": "exl3"}, "quant_method None"),
        (
            {
                "quantization_config": {
                    "quant_method": "exl3",
                    "base_quantization_config": {"weight_block_size": [1, 32]},
                }
            },
            "weight_block_size = [1, 32]",
        ),
        ({"quantization_config": {"quant_method": "exl3", "codebook": "mul1"}}, "codebook = 'mul1'"),
    ],
)
def test_a_wrong_config_is_explained(tmp_path, change, message):
    [problem] = check(write_hollow(tmp_path, CONFIG | change, HEADERS))
    assert message in problem


def test_a_folder_without_a_config_is_explained(tmp_path):
    assert check(tmp_path) == [f"{tmp_path / 'config.json'} is missing"]


def test_the_codebook_marker_may_have_one_axis(tmp_path):
    headers = HEADERS | {name: ("I32", (1,)) for name in HEADERS if name.endswith(".mcg")}
    assert check(write_hollow(tmp_path, CONFIG, headers)) == []


def test_a_checkpoint_stripped_of_its_whole_drafter_passes(tmp_path):
    headers = {name: header for name, header in HEADERS.items() if not name.startswith("mtp.")}
    assert check(write_hollow(tmp_path, CONFIG, headers)) == []


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    (other := tmp_path / "other").mkdir()
    write_hollow(other, CONFIG, {"norm.weight": HEADERS["norm.weight"]}, shards=1)
    next(other.glob("*.safetensors")).rename(tmp_path / "extra.safetensors")
    assert check(write_hollow(tmp_path, CONFIG, HEADERS)) == ["norm.weight is in the checkpoint twice"]


@pytest.mark.parametrize(("chosen", "problems"), [("extra", 1), ("model-00001-of-00001", 0)])
def test_the_index_settles_which_of_two_copies_counts(tmp_path, chosen, problems):
    (other := tmp_path / "other").mkdir()
    write_hollow(other, CONFIG, {"norm.weight": ("BF16", (7,)), "note": ("U8", (1,))}, shards=1)
    next(other.glob("*.safetensors")).rename(tmp_path / "extra.safetensors")
    index = dict.fromkeys(HEADERS, "model-00001-of-00001.safetensors")
    index |= {"note": "extra.safetensors", "norm.weight": f"{chosen}.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    found = check(write_hollow(tmp_path, CONFIG, HEADERS, shards=1))
    assert found == ["norm.weight has shape [7], expected [256]"] * problems


def test_a_fault_in_every_expert_gives_a_short_list(tmp_path):
    k9 = {
        name: ("I16", (*shape[:2], 144)) for name, (_, shape) in HEADERS.items() if name.endswith("trellis")
    }
    problems = check(write_hollow(tmp_path, CONFIG, HEADERS | k9))
    assert len(problems) == 8
    assert "the rate is 9 bits" in problems[-1] and problems[-1].endswith(f"(and {len(k9) - 8} more)")


def test_the_slices_of_a_matrix_must_have_one_rate(tmp_path):
    headers, name = expected_headers(PRUNED, tiny_config(PRUNED)), "layers.1.ffn.experts.3.w2.rank2.trellis"
    assert check(write_hollow(tmp_path, tiny_config(PRUNED), headers)) == []
    [problem] = check(write_hollow(tmp_path, tiny_config(PRUNED), headers | {name: ("I16", (8, 16, 32))}))
    assert problem.startswith(name) and problem.endswith("it is K2, and the matrix's first slice is not")


def stored_bytes(table, float32=("hc_", "attn_sink", ".ape", "gate.bias")):
    """With the small tensors that DeepSeek keeps in float32."""
    return sum(
        size_of("F32" if any(part in name for part in float32) else each.dtypes[0], each.shape or (1,))
        for name, each in table.items()
    )


def test_the_other_tables_add_up_to_their_published_sizes():
    """Of the 216 experts with their slices merged, the vision model, and their MXFP4 drafter."""
    merged = real_config(PRUNED) | {"hybrid_tr3_tail": {"tp": 1}}
    totals = []
    for config in (merged, real_config(VISION)):
        form, sizes = FORMAT.fitted(config, {}), read_dimensions(config)
        totals.append(stored_bytes(target_tensors(form, sizes) | drafter_tensors(form, sizes, sizes.drafter)))
    assert totals[0] == pytest.approx(106_096_777_512, abs=13e6), "as much as its files' headers take"
    assert totals[1] + (1238 + 2064 + 3303) * 2**20 == 91_822_259_960, "a bit more for each K3 matrix"
    sizes = read_dimensions(merged)
    assert stored_bytes(drafter_tensors(RELEASED, sizes, sizes.drafter)) == 9_257_533_500


def test_the_drafters_experts_are_chosen_by_category_and_then_by_rank(tmp_path):
    """Experts 1 and 4 were pruned. The first 32 of a category count, so 9 comes only by its general rank."""
    categories = {"tool_calling": {"42": [7, 5]}, "agentic_tool_trajectory": {"42": [5, *[1] * 31, 9]}}
    maps = {"mtp_keep": [0, 2, 3, 5, 6, 7, 9], "mtp_keep_from_layer": 42, "mtp_ranked": [4, 7, 2, 9, 0]}
    plan = tmp_path / "REAP_K7_PLAN.json"
    plan.write_text(json.dumps({"keep_maps": maps | {"structured_ranked_by_category": categories}}))
    assert [choose_experts(tmp_path, 7, count) for count in (1, 2, 3)] == [(3,), (3, 5), (1, 3, 5)]
    with pytest.raises(CheckpointError, match="ranks 5 of the drafter's experts; 6 are wanted"):
        choose_experts(tmp_path, 7, 6)
    with pytest.raises(CheckpointError, match="is of a drafter with 7 experts; this one has 256"):
        choose_experts(tmp_path, 256, 2)
    plan.write_text(json.dumps({"keep_maps": maps}))
    with pytest.raises(CheckpointError, match="lacks the drafter's rankings"):
        choose_experts(tmp_path, 7, 2)
