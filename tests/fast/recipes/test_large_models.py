"""The largest recipes through `sparkserve run --dry-run`."""

import json
import os
from unittest.mock import patch

import pytest

from sparkserve.base.paths import project_root
from sparkserve.cli.main import main

M3, M3_EAGLE, V41 = "minimax-m3-2x", "minimax-m3-eagle3-2x", "deepseek-v4.1-flash-4x"
NVFP4, KVARN = "minimax-m3-nvfp4-2x", "minimax-m3-kvarn-2x"


@pytest.fixture
def dry_run(tmp_path, capsys):
    """Gives each rank's flags and environment, and the findings of one level by their code."""

    def run(recipe, nodes, *words, level="error"):
        (config := tmp_path / ".env").touch()
        hosts = ",".join(f"127.0.0.{number + 1}" for number in range(nodes))
        with patch.dict(os.environ, {"HOME": str(tmp_path)}, clear=True):
            status = main(
                ["run", str(recipe), "--dry-run", "--json", f"--config={config}", "-n", hosts, *words]
            )
        report = json.loads(capsys.readouterr().out)
        assert status == any(finding["level"] == "error" for finding in report["findings"])
        return report["nodes"], {
            finding["code"]: f"{finding['message']} {finding['fix']}"
            for finding in report["findings"]
            if finding["level"] == level
        }

    return run


def flag(node, name):
    return node["argv"][node["argv"].index(name) + 1]


@pytest.mark.parametrize("recipe", [M3, M3_EAGLE])
def test_minimax_asks_for_a_headless_host(dry_run, recipe):
    nodes, warnings = dry_run(recipe, 2, level="warning")
    assert float(flag(nodes[0], "--gpu-memory-utilization")) == 0.93
    assert "headless" in warnings["high-memory"]


def test_minimax_with_and_without_the_drafter(dry_run):
    ([drafting, _], errors), ([plain, _], more) = dry_run(M3_EAGLE, 2), dry_run(M3, 2)
    assert errors == more == {}
    assert json.loads(flag(drafting, "--speculative-config"))["num_speculative_tokens"] == 3
    assert "--speculative-config" not in plain["argv"]
    assert flag(plain, "--max-model-len") == flag(drafting, "--max-model-len") == "auto"
    assert flag(plain, "--kv-cache-dtype") == flag(drafting, "--kv-cache-dtype") == "fp8_e4m3"


@pytest.mark.parametrize("recipe", [M3, M3_EAGLE])
def test_thinking_mode_is_a_setting(dry_run, recipe):
    for words, mode in (((), "enabled"), (("-e", "THINKING_MODE=adaptive"), "adaptive")):
        nodes, _ = dry_run(recipe, 2, *words)
        assert json.loads(flag(nodes[0], "--default-chat-template-kwargs")) == {"thinking_mode": mode}
    assert "enabled, adaptive, disabled" in dry_run(recipe, 2, "-e", "THINKING_MODE=on")[1]["bad-setting"]


@pytest.mark.parametrize(
    "words",
    ["--kv-cache-dtype nvfp4", "--kv-cache-dtype kvarn_k4v2_g128", "-ac.indexer_kv_dtype kvarn"],
)
def test_the_forks_caches_are_refused_with_the_way_to_get_them(dry_run, words):
    [text] = dry_run(M3_EAGLE, 2, "--", *words.split())[1].values()
    assert "stock vLLM lacks" in text and NVFP4 in text and KVARN in text


@pytest.mark.parametrize(
    ("recipe", "words", "cache", "drafts"),
    [
        (NVFP4, "", "nvfp4", 3),
        (KVARN, "", "kvarn_k4v2_g128", 0),
        (KVARN, "-e DRAFT_TOKENS=2", "kvarn_k4v2_g128", 2),
    ],
)
def test_minimax_with_a_packed_cache(dry_run, recipe, words, cache, drafts):
    nodes, errors = dry_run(recipe, 2, *words.split())
    assert errors == {} and len(nodes) == 2
    for node in nodes:
        assert (flag(node, "--kv-cache-dtype"), flag(node, "--attention-backend")) == (cache, "PACKED_KV")
        assert ("--speculative-config" in node["argv"]) == bool(drafts)
        assert (
            not drafts or json.loads(flag(node, "--speculative-config"))["num_speculative_tokens"] == drafts
        )


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("--kv-cache-dtype fp8", "Set --kv-cache-dtype to nvfp4 or kvarn_k4v2_g128"),
        ("--kv-cache-dtype nvfp4_4over6", "Set --kv-cache-dtype to nvfp4 or kvarn_k4v2_g128"),
        ("--attention-backend TRITON_ATTN", "Set --attention-backend PACKED_KV"),
        ("-ac.indexer_kv_dtype fp8", "Set indexer_kv_dtype to nvfp4"),
        ("--kv-cache-dtype fp8 --attention-backend TRITON_ATTN", "Set indexer_kv_dtype to fp8"),
    ],
)
@pytest.mark.parametrize("recipe", [NVFP4, KVARN])
def test_half_a_packed_cache_is_refused(dry_run, recipe, words, fix):
    assert fix in dry_run(recipe, 2, "--", *words.split())[1]["flag-conflict"]


def test_deepseek_fits_four_nodes_with_the_tables_on_disk(dry_run):
    nodes, errors = dry_run(V41, 4, "-e", "ENGRAM_CACHE_GIB=2.5")
    assert errors == {} and len(nodes) == 4
    for node in nodes:
        assert node["env"]["SPARKSERVE_MODS"] == "engram-disk"
        assert node["env"]["SPARKSERVE_ENGRAM_CACHE_GIB"] == "2.5"
        assert json.loads(flag(node, "--speculative-config"))["method"] == "dspark"


def test_the_fit_check_counts_only_resident_weights(dry_run):
    _, errors = dry_run(V41, 2, "-e", "TENSOR_PARALLEL_SIZE=2")
    assert "286.8 GiB / 2 nodes = 143.4 GiB" in errors["weights-do-not-fit"]


@pytest.mark.parametrize("sized", [True, False], ids=["our recipe", "a recipe that gives no size"])
def test_deepseek_is_refused_without_the_mod(dry_run, tmp_path, sized):
    text = (project_root() / f"recipes/{V41}.yaml").read_text()
    if not sized:
        text = "".join(line for line in text.splitlines(keepends=True) if "_gb:" not in line)
    (recipe := tmp_path / "in-memory.yaml").write_text(text.replace("mods: [engram-disk]", "mods: []"))
    refusal = dry_run(recipe, 4)[1]["weights-do-not-fit"]
    assert "475.9 GiB / 4 nodes = 119.0 GiB" in refusal and "= 101.6 GiB" in refusal
    assert "Add engram-disk" in refusal


@pytest.mark.parametrize(("drafts", "sizes"), [(5, [5, 6, 10, 12, 15, 18]), (0, [1, 2, 3])])
def test_every_decode_batch_has_a_graph_of_its_own(dry_run, drafts, sizes):
    [head, *_], _ = dry_run(V41, 4, "-e", f"DSPARK_TOKENS={drafts}", "-e", "MAX_NUM_SEQS=3")
    assert json.loads(flag(head, "--compilation-config"))["cudagraph_capture_sizes"] == sizes
    assert ("--speculative-config" in head["argv"]) == bool(drafts)
