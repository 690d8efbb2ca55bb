"""`fit`, and the checks that `check`, the dry run and a start make from `config.json`."""

import json
import random

import pytest

from sparkserve.cli.main import main
from sparkserve.models.footprint import CPU_PROCESSES, SPARK_BYTES, node_bytes
from sparkserve.recipes.catalogue import STARTER, catalogue
from sparkserve.recipes.listing import summaries
from sparkserve_mods.packed_kv.formats import KVARN, NVFP4, TAIL, token_bytes
from tests.support.described_models import BERT, LLAMA_70B, QWEN3_8B, errors, reported, write_model
from tests.support.planning import ARCH, plan

GIB = 2**30
_LATENT = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "num_hidden_layers": 61}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 18, "sliding_window": 128}
_LINEAR = {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "linear_conv_kernel_dim": 4}
_LINEAR |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
_LINEAR |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}


@pytest.mark.parametrize(
    ("changes", "each"),
    [
        ({}, 36 * 8 * 128 * 2 * 2),
        (_LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 61 * 576 * 2),
        (_WINDOWS, 18 * 8 * 128 * 2 * 2),
        (_LINEAR, 9 * 8 * 128 * 2 * 2),
        (BERT, 0),
    ],
)
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_token_takes_what_its_growing_layers_hold(tmp_path, capsys, changes, each, nodes):
    status, report = reported(
        capsys, "fit", write_model(tmp_path / "m", QWEN3_8B | changes), "--nodes", nodes
    )
    assert (status, report["fits"], report["kv_bytes_per_token"]) == (0, True, each)


def test_the_longest_context_follows_nodes_streams_type_and_neighbours(tmp_path, capsys):
    folder = write_model(tmp_path / "m", LLAMA_70B, gb=88)
    _, report = reported(capsys, "fit", folder)
    longest = (0.85 * SPARK_BYTES - 88e9 - 2 * GIB) / 327680
    one, two, _ = (layout["max_context"] for layout in report["layouts"])
    assert report["weights_bytes"] == pytest.approx(88e9)
    assert report["max_context"] == one["bf16"]["1"] == pytest.approx(longest, abs=64)
    assert (one["bf16"]["4"], one["fp8"]["1"]) == pytest.approx((longest / 4, longest * 2), abs=64)
    assert two["bf16"]["1"] == 131072
    assert errors(reported(capsys, "fit", folder, "--context", "128K")[1]) == ["context-does-not-fit"]
    assert reported(capsys, "fit", folder, "--context", "128K", "--nodes", 2)[1]["fits"]
    assert errors(reported(capsys, "fit", folder, "--nodes", 3)[1]) == ["heads-do-not-divide"]
    status, beside = reported(capsys, "fit", folder, "--with", "qwen3-4b")
    assert (status, beside["fits"], errors(beside)) == (1, False, ["weights-do-not-fit"])


@pytest.mark.parametrize("changes", [{"attention_chunk_size": 8192}, {"architectures": ["UnheardOfModel"]}])
def test_an_unknown_layout_gets_no_figure(tmp_path, capsys, changes):
    folder = write_model(tmp_path / "m", QWEN3_8B | changes)
    _, report = reported(capsys, "fit", folder)
    assert [report[key] for key in ("kv_bytes_per_token", "max_context", "fits")] == [None] * 3
    assert main(["fit", str(folder)]) == 0
    assert "[unknown-layout]" in capsys.readouterr().err


def recipe_for(folder, **keys):
    (path := folder.with_suffix(".yaml")).write_text(
        json.dumps({"format": 1, "model": {"repo": str(folder)}, **keys})
    )
    return path


@pytest.mark.parametrize(
    ("gb", "context", "code"),
    [
        (88, 131072, "context-does-not-fit"),
        (16, 131073, "length-beyond-model"),
        (812, 8, "weights-do-not-fit"),
    ],
)
def test_check_the_dry_run_fit_and_the_start_agree(tmp_path, capsys, gb, context, code):
    recipe = recipe_for(write_model(tmp_path / "m", LLAMA_70B, gb=gb), settings={"MAX_MODEL_LEN": context})
    assert errors(reported(capsys, "check", recipe)[1][0]) == [code]
    for words in (["run", "--dry-run"], ["run", "-d"], ["fit"]):
        status, report = reported(capsys, *words, recipe)
        assert (status, errors(report)) == (1, [code])


def test_a_recipes_own_facts_refuse_before_anything_is_cached(capsys):
    three = ["-n", "192.0.2.1,192.0.2.2,192.0.2.3", "-e", "TENSOR_PARALLEL_SIZE=3"]
    [finding] = reported(capsys, "run", "deepseek-v4-flash-2x", "--dry-run", *three)[1]["findings"]
    assert finding["code"] == "heads-do-not-divide" and "1, 2, 4, 8," in finding["fix"]
    long = reported(capsys, "run", "qwen3-4b", "--dry-run", "--max-model-len", 10**7)[1]
    assert errors(long) == ["length-beyond-model"]


def test_set_and_show_make_the_same_checks(capsys):
    assert main(["set", "qwen3-4b", "MAX_MODEL_LEN=10M"]) == 1
    assert "[length-beyond-model]" in capsys.readouterr().err
    assert main(["set", "qwen3-4b", "MAX_MODEL_LEN=10M", "--force"]) == 0
    assert errors(reported(capsys, "show", "qwen3-4b")[1]) == ["length-beyond-model"]


@pytest.mark.parametrize(("settings", "blocks"), [({}, 67), ({"MAX_NUM_BATCHED_TOKENS": 8192}, 259)])
def test_a_window_also_holds_two_steps_of_the_recipes_size(tmp_path, capsys, settings, blocks):
    folder = write_model(tmp_path / "m", QWEN3_8B | _WINDOWS | {"layer_types": ["sliding_attention"] * 36})
    report = reported(capsys, "fit", recipe_for(folder, settings=settings), "--context", "32K")[1]
    assert report["kv_bytes"] == blocks * 64 * 36 * 8 * 128 * 2 * 2


def test_a_leftover_model_path_is_named(tmp_path, capsys):
    other = ["-e", f"MODEL_PATH={write_model(tmp_path / 'llama', LLAMA_70B)}"]
    assert errors(reported(capsys, "check", "gpt-oss-120b", *other)[1][0]) == ["wrong-model"]
    status, [same_kind] = reported(capsys, "check", "demo", *other, "-e", "MEMORY_CHECK=0")
    assert (status, [finding["code"] for finding in same_kind["findings"]]) == (0, ["wrong-model"])


def test_no_configuration_gives_a_traceback(tmp_path, capsys):
    chance, folder = random.Random(0), write_model(tmp_path / "m", {})
    keys = [
        *QWEN3_8B,
        *_LINEAR,
        *_WINDOWS,
        "kv_lora_rank",
        "rope_scaling",
        "text_config",
        "quantization_config",
    ]
    values = [None, 0, -1, 1, 10**30, 1.5, True, "x", [], ["x"], [{}], {"factor": 1e-9}, {"factor": 4}]
    for _ in range(25):
        config = QWEN3_8B | chance.choice([{}, _LINEAR, _WINDOWS])
        config |= {key: chance.choice(values) for key in chance.sample(keys, 2)}
        (folder / "config.json").write_text(json.dumps(config))
        for command in ("fit", "check"):
            main([command, str(folder)])
            assert "[internal-error]" not in capsys.readouterr().err, config


def test_a_servers_memory_is_its_share_or_on_a_cpu_its_parts(tmp_path):
    assert node_bytes(plan(tmp_path, "qwen3-4b").accepted(), 100 * GIB) == 33 * GIB
    # The demo's weights are stored in 16 bits and served in 32.
    undownloaded = plan(tmp_path, "demo", inherited=ARCH | {"HF_HUB_CACHE": str(tmp_path / "empty")})
    assert node_bytes(undownloaded.accepted()) == CPU_PROCESSES + 540_000_000 + GIB // 2


def test_a_gpu_recipe_is_never_said_to_have_been_served_on_a_cpu():
    said = {summary.name for summary in summaries()[0] if "served on a CPU" in summary.cells()[-1]}
    assert said == {"demo", "demo-2x"}


@pytest.mark.parametrize("name", sorted(catalogue().keys() - {STARTER}))
def test_a_long_prompt_does_not_stall_the_other_users(tmp_path, name):
    launch = plan(tmp_path, name, assume_nodes=True).accepted()
    recipe, argv = launch.recipe, launch.nodes[0].argv
    shared = recipe.settings.get("MAX_NUM_SEQS") != 1 and "chat" in recipe.capabilities
    expected = shared and recipe.device == "gpu" and not recipe.image
    assert ("--long-prefill-token-threshold" in argv, "--prefill-schedule-interval" in argv) == (
        expected,
    ) * 2


def test_that_cap_is_left_out_of_a_shorter_context_as_vllm_would_refuse_it(tmp_path):
    argv = plan(tmp_path, "gpt-oss-120b", e={"MAX_MODEL_LEN": "1K"}).accepted().nodes[0].argv
    assert "--long-prefill-token-threshold" not in argv


_M3 = {"architectures": ["MiniMaxM3SparseForCausalLM"], "num_hidden_layers": 60, "num_key_value_heads": 4}
_M3 |= {"index_head_dim": 128, "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 57}
_PACKED = {"attention-backend": "PACKED_KV", "max-num-seqs": 2}


@pytest.mark.parametrize(
    ("changes", "cache", "index", "each", "tails"),
    [
        ({}, "nvfp4", None, 36 * 8 * token_bytes(NVFP4, 128), 0),
        ({}, KVARN, None, 36 * 8 * token_bytes(KVARN, 128), 2 * 36 * 8 * TAIL * 512),
        ({"head_dim": 64}, KVARN, None, 36 * 8 * token_bytes(KVARN, 64), 2 * 36 * 8 * TAIL * 256),
        (_M3, "fp8", "fp8", 60 * 4 * 256 + 57 * 128, 0),
        (_M3, "nvfp4", "nvfp4", 60 * 4 * token_bytes(NVFP4, 128) + 57 * 72, 0),
        (_M3, KVARN, "nvfp4", 60 * 4 * token_bytes(KVARN, 128) + 57 * 72, 2 * 60 * 4 * TAIL * 512),
    ],
)
def test_a_recipes_packed_cache_and_index_keys_are_counted(
    tmp_path, capsys, changes, cache, index, each, tails
):
    folder = write_model(tmp_path / "m", QWEN3_8B | changes | {"max_position_embeddings": 2**26})
    args = {"kv-cache-dtype": cache} | ({} if cache == "fp8" else _PACKED)
    args |= {"attention-config": {"indexer_kv_dtype": index}} if index else {}
    mods = ["packed-kv", "minimax-m3-packed-kv"] if index else ["packed-kv"]
    recipe = recipe_for(folder, mods=mods, args=args)
    _, report = reported(capsys, "fit", recipe, "--context", 1000)
    assert report["kv_bytes"] == 1024 * each
    assert report["max_context"] == (report["layouts"][0]["cache_bytes"] - tails) // each // 128 * 128
    assert main(["fit", str(recipe)]) == 0
    assert f"{each:,} in {cache}" in capsys.readouterr().out
