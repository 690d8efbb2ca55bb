import json
import os
import shlex

import pytest

from sparkserve.recipes.mods import Mod, known_mods
from sparkserve.weights.headers import INDEX_NAME, CheckpointError, read_header, read_tensors
from sparkserve.weights.preflight import check_checkpoint
from tests.support.checkpoints import FIRST, SECOND, safetensors_bytes, write_checkpoint
from tests.support.quantized_configs import FP4_WITHOUT_METHOD

KNOWN = ("fp8", "awq", "gptq", "modelopt", "compressed-tensors")


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model")


def only(findings):
    (finding,) = findings
    return finding


def test_a_whole_checkpoint_passes(folder):
    assert check_checkpoint(folder, quantizations=KNOWN, budget=8192) == []
    tensor = read_tensors(folder)["b"]
    assert (tensor.dtype, tensor.shape, tensor.offset + tensor.size) == (
        "U8",
        (4096,),
        tensor.path.stat().st_size,
    )


def test_a_file_cut_at_any_length_is_truncated(tmp_path):
    path, whole = tmp_path / "cut.safetensors", safetensors_bytes({"a": 8, "b": 8})
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="is truncated"):
            read_header(path)


def framed(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
        (framed(b"[" * 100_000), "invalid JSON"),
        (framed(b"[]"), "not an object"),
        (framed(b'{"a": {"dtype": "U8", "shape": [1], "data_offsets": [4, 0]}}'), "malformed"),
        (safetensors_bytes({"a": 1}) + b"\0", "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_shard_is_named(folder, content, words):
    (folder / FIRST).write_bytes(content)
    finding = only(check_checkpoint(folder))
    assert finding.level == "error" and FIRST in finding.message and words in finding.message


def test_every_problem_comes_in_one_pass(folder):
    (folder / FIRST).unlink()
    os.truncate(folder / SECOND, 1000)
    (folder / "config.json").write_text("{,}")
    for name in ("tokenizer.json", "README.md"):
        (folder / name).unlink()
        (folder / name).symlink_to("../../blobs/gone")
    messages = [finding.message for finding in check_checkpoint(folder)]
    expected = [
        "tokenizer.json is a link to ../../blobs/gone",
        f"shards: {FIRST}",
        "truncated",
        "invalid JSON",
    ]
    assert all(words in message for words, message in zip(expected, messages, strict=True))


def test_a_gap_in_the_shards_is_seen_without_an_index(folder):
    (folder / INDEX_NAME).unlink()
    (folder / SECOND).unlink()
    assert SECOND in only(check_checkpoint(folder)).message
    (folder / FIRST).unlink()
    assert "no weight files" in only(check_checkpoint(folder)).message


def test_a_stale_index_only_warns(folder):
    (folder / INDEX_NAME).write_text(json.dumps({"weight_map": {"a": FIRST, "b": SECOND, "c": FIRST}}))
    assert only(check_checkpoint(folder)).level == "warning"


def test_a_wrong_model_path_is_explained(folder):
    assert "does not exist" in only(check_checkpoint(folder / "typo")).message
    assert "is not a folder" in only(check_checkpoint(folder / FIRST)).message
    assert f"MODEL_PATH={folder}" in only(check_checkpoint(folder.parent)).fix


def test_weights_must_fit(folder):
    finding = only(check_checkpoint(folder, budget=4096))
    assert (
        finding.code == "weights-too-large" and "8.0 KiB" in finding.message and "4.0 KiB" in finding.message
    )


def test_a_mods_check_runs_on_a_whole_checkpoint_only(folder):
    mods = [Mod("lister", "", "0", checkpoint_check="os:listdir"), Mod("plain", "", "0")]
    assert {finding.code for finding in check_checkpoint(folder, mods=mods)} == {"mod-checkpoint"}
    (folder / FIRST).unlink()
    assert only(check_checkpoint(folder, mods=mods)).code == "checkpoint-damaged"


@pytest.mark.parametrize(
    "mod", [mod for mod in known_mods().values() if mod.checkpoint_check], ids=lambda m: m.name
)
def test_each_mods_check_copes_with_a_foreign_checkpoint(folder, mod):
    assert {finding.code for finding in check_checkpoint(folder, mods=[mod])} <= {"mod-checkpoint"}


def check(tmp_path, section, **options):
    folder = write_checkpoint(tmp_path, {"quantization_config": section})
    return check_checkpoint(folder, **{"quantizations": KNOWN, **options})


@pytest.mark.parametrize(
    "attempt",
    [
        {},
        {"quantization": "modelopt_fp4"},
        {"hf_overrides": {"quantization_config": {"quant_method": "modelopt"}}},
    ],
)
def test_an_undetected_quantization_gets_the_override_that_works(tmp_path, attempt):
    finding = only(check(tmp_path, FP4_WITHOUT_METHOD, **attempt))
    override = json.loads(shlex.split(finding.fix)[-1])
    assert override["quantization_config"] == {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["lm_head"],
        "kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False},
    }
    assert check(tmp_path, FP4_WITHOUT_METHOD, hf_overrides=override) == []


def test_the_override_keeps_the_users_other_overrides(tmp_path):
    assert '"rope_theta":5' in only(check(tmp_path, FP4_WITHOUT_METHOD, hf_overrides={"rope_theta": 5})).fix


@pytest.mark.parametrize(
    ("section", "options", "codes"),
    [
        ({"quant_method": "auto-round"}, {}, []),
        ({"quant_method": "compressed_tensors"}, {}, []),
        ({"quant_method": "AWQ"}, {"quantization": "awq_marlin"}, []),
        ({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}, {}, []),
        ({"quant_method": "fp8"}, {"quantization": "exl3"}, []),
        ({"quant_method": "newer"}, {"quantizations": None}, []),
        ({"quant_method": "newer"}, {}, ["quantization-unknown"]),
        ({"quant_method": "awq"}, {"quantization": "fp8"}, ["quantization-mismatch"]),
        ({"bits": 4, "group_size": 64}, {}, ["quantization-undetected"]),
        ("fp8", {}, ["quantization-undetected"]),
    ],
)
def test_quantization_methods(tmp_path, section, options, codes):
    assert [finding.code for finding in check(tmp_path, section, **options)] == codes


def test_a_method_that_a_mod_brings_names_the_mod(tmp_path):
    assert "`exl3`" in only(check(tmp_path, {"quant_method": "exl3"})).fix


def test_another_images_vllm_gets_only_a_warning(tmp_path):
    assert only(check(tmp_path, FP4_WITHOUT_METHOD, quantizations=None)).level == "warning"
