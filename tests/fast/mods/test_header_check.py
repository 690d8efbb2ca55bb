"""The check that runs before vLLM starts. Faults in single tensors are in tests/engine/deepseek_v4."""

import json
import subprocess
import sys

import pytest

from sparkserve_mods.exl3.layout import check
from tests.support.deepseek_configs import MODS, real_config, tiny_config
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
        ({"vision_n_layers": 32}, "vision tower"),
        ({"hidden_size": "256"}, "hidden_size = '256', expected a whole number"),
        ({"moe_intermediate_size": 384}, "expected a multiple of 256"),
        ({"o_groups": 0}, "o_groups = 0"),
        ({"n_routed_experts": 10**9}, "the limit is 100,000"),
        ({"compress_ratios": [0, 0]}, "a list of at least 4 entries"),
        ({"compress_ratios": [0, 0, 4, [8]]}, "[8] in compress_ratios"),
        ({"dspark_markov_rank": None}, "dspark_markov_rank = None"),
        ({"quantization_config": "exl3"}, "quant_method None"),
        ({"quantization_config": {"quant_method": "exl3", "bits": 2.1}}, "bits = 2.1"),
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


def test_a_fault_in_every_expert_gives_a_short_list(tmp_path):
    k3 = {name: ("I16", (*shape[:2], 48)) for name, (_, shape) in HEADERS.items() if name.endswith("trellis")}
    problems = check(write_hollow(tmp_path, CONFIG, HEADERS | k3))
    assert len(problems) == 8
    assert problems[-1].endswith(f"uniform K2 checkpoints are supported (and {len(k3) - 8} more)")
