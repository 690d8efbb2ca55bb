"""Plans for SGLang, and what is read of its log and its metrics."""

import json
import shlex

import pytest

from sparkserve.base.paths import project_root
from sparkserve.container.diagnosis.explain import Diagnoser
from sparkserve.flags.table import SGLANG_TABLE_FILE
from sparkserve.plan.convert import convert
from sparkserve.plan.image_choice import Engine
from sparkserve.plan.launch import flag_value, meeting_point
from sparkserve.protocol.state import State, describe, parse_state
from sparkserve.recipes.catalogue import load_recipe
from sparkserve.watch.figures import parse_reading
from tests.support.planning import codes, command, only, plan

V41 = "deepseek-v4.1-flash-sglang-4x"
IMAGE = f"example/sglang@sha256:{'0' * 64}"
RECIPE = f"format: 1\nengine: sglang\nimage: {IMAGE}\nmodel: {{repo: a/b}}\n"
SEEN = Engine("sha256:1", SGLANG_TABLE_FILE.read_text(), True, False, None)
THEIRS = f"""\
recipe_version: "2"
model: a/b
runtime: sglang
container: {IMAGE}
env: {{HF_TOKEN: hf_{"a" * 34}}}
defaults: {{max_model_len: 8192, tensor_parallel: 1, gpu_memory_utilization: 0.5}}
command: |
  python3 -m sglang.launch_server --model-path {{model}} --tp {{tensor_parallel}} \\
    --context-length {{max_model_len}} --mem-fraction-static {{gpu_memory_utilization}}
"""


def test_the_settings_set_sglangs_flags(tmp_path):
    env = "MAX_MODEL_LEN=64K\nGPU_MEMORY_UTILIZATION=0.6\n"
    env += "MAX_NUM_SEQS=3\nMAX_NUM_BATCHED_TOKENS=-1\nAPI_KEY=secret-key\n"
    result = plan(tmp_path, RECIPE, env=env, after=["--max-total-tokens", "2Mi"], image=SEEN)
    assert not result.findings
    assert command(result) == (
        "sglang serve a/b --enable-metrics --context-length 65536 --mem-fraction-static 0.6 "
        "--max-running-requests 3 --chunked-prefill-size -1 --host 127.0.0.1 --port 8000 "
        "--max-total-tokens 2097152"
    )
    assert flag_value(result.launch.nodes[0].argv, "--max-model-len") == "65536"
    assert result.launch.api_key == "secret-key"


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("SGLANG_CACHE_DIR=", "empty-env", "SGLANG_CACHE_DIR"),
        ("CUTE_DSL_ARCH=sm_120", "wrong-arch", "sm_121a"),
        ("EXTRA_VLLM_ARGS=--mem-frac 0.5", "extra-args-override", "Set GPU_MEMORY_UTILIZATION=0.5"),
        ("EXTRA_VLLM_ARGS=--enforce-eager", "unknown-flag", "SGLang 0.5.23 has no flag"),
        ("EXTRA_VLLM_ARGS=--dist-init-addr a:1", "reserved-flag", "--dist-init-addr a:1"),
        ("EXTRA_VLLM_ARGS=--model-path c/d", "reserved-flag", "MODEL_PATH"),
        ("EXTRA_VLLM_ARGS=--context-length 64K", "bad-value", "8Ki"),
        ("EXTRA_VLLM_ARGS=--json-model-override-args {", "bad-json", "JSON"),
        ("EXTRA_VLLM_ARGS=--tool-call-parser deepseek_v41", "bad-choice", "deepseekv41"),
        ("MAX_MODEL_LEN=auto", "bad-value", "--context-length auto"),
        ("GPU_MEMORY_UTILIZATION=0.99", "high-memory", "--mem-fraction-static 0.99"),
        ("RECIPE_IMAGE=sparkserve", "needs-image", "our image has only vLLM"),
    ],
)
def test_mistakes_are_refused_as_with_vllm(tmp_path, line, code, said):
    assert said in only(plan(tmp_path, RECIPE, env=f"{line}\n", image=SEEN), code)


def test_an_unknown_flag_only_warns_until_the_image_is_read(tmp_path):
    only(plan(tmp_path, RECIPE + "args: {of-a-fork: 1}\n"), "unknown-flag", "warning")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (RECIPE.replace(f"image: {IMAGE}\n", ""), "needs-image"),
        (RECIPE + "mods: [engram-disk]\n", "bad-recipe"),
        (RECIPE.replace(IMAGE, "{name: a/b, command: [start]}"), "bad-recipe"),
    ],
)
def test_what_only_vllm_can_have_is_refused(tmp_path, text, code):
    only(plan(tmp_path, text), code)


def test_our_image_never_stands_in_and_the_fix_says_how_to_build(tmp_path):
    result = plan(tmp_path, V41, assume_nodes=True, image="absent")
    (finding,) = (each for each in result.findings if each.level == "error")
    assert finding.code == "needs-image" and "docker build -f Dockerfile.canary-roce" in finding.fix


def test_each_rank_finds_the_head_and_only_the_head_is_open(tmp_path):
    env = "CLUSTER_NODES=a,b,c,d\nMASTER_PORT=20000\nBIND_ADDRESS=0.0.0.0\nAPI_KEY=secret-key\n"
    result = plan(tmp_path, V41, env=env, node_env={"a": {"VLLM_HOST_IP": "fd00::1"}}, image=SEEN)
    assert codes(result) == ["caution"]
    for rank, node in enumerate(result.launch.nodes):
        assert command(result, rank).endswith(
            f"--nnodes 4 --node-rank {rank} --dist-init-addr [fd00::1]:20002"
        )
        assert meeting_point(node.argv) == ("fd00::1", 20000)
        assert flag_value(node.argv, "--host") == ("127.0.0.1" if rank else "0.0.0.0")


@pytest.mark.parametrize("text", [THEIRS, THEIRS.replace("runtime: sglang\n", "")])
def test_a_sparkrun_file_runs_and_converts(tmp_path, text):
    theirs = plan(tmp_path, text, e={"MAX_MODEL_LEN": "4K"}, image=SEEN)
    assert not theirs.findings
    assert command(theirs).startswith(
        "sglang serve a/b --tp-size 1 --context-length 4096 --mem-fraction-static 0.5"
    )
    converted = convert(load_recipe(tmp_path / "mine.yaml"))[0]
    ours = plan(tmp_path, converted, e={"MAX_MODEL_LEN": "4K"}, image=SEEN)
    assert sorted(shlex.split(command(ours))) == sorted(shlex.split(command(theirs)))


def test_a_file_for_vllm_that_calls_sglang_is_refused(tmp_path):
    result = plan(tmp_path, THEIRS.replace("runtime: sglang", "runtime: vllm"))
    assert "Write `runtime: sglang`" in only(result, "other-engine")


def test_its_metrics_give_the_same_figures():
    """The page is SGLang 0.5.23's, after 11 tokens of prompts, of which 2 were cached."""
    reading = parse_reading((project_root() / "tests/data/sglang-metrics.txt").read_text())
    assert (reading.prefilled, reading.running, reading.waiting, reading.kv_tokens) == (9, 0, 0, 8192)
    counters = reading.counters
    assert (counters.cache_queries, counters.cache_hits, counters.generated_tokens) == (11, 2, 14)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            "kv-cache-no-room",
        ),
        (
            "ValueError: Warning: User-specified context_length (9000) is greater than the derived "
            "context_length (8192). This may lead to incorrect model outputs or CUDA errors.",
            "length-beyond-model",
        ),
    ],
)
def test_its_failures_are_named(error, code):
    diagnoser = Diagnoser()
    diagnoser.feed(
        "[2026-01-01 00:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):\n"
        f'  File "scheduler.py", line 1, in run_scheduler_process\n    start()\n{error}\n\n'
        "[2026-01-01 00:00:00] Received sigquit from a child process. It usually means the child failed.\n"
    )
    assert diagnoser.cause().finding.code == code


def test_a_new_boot_ends_the_errors_of_the_last():
    diagnoser = Diagnoser()
    diagnoser.feed("RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.\n")
    assert diagnoser.cause()
    diagnoser.feed("[sparkserve] Phase: starting SGLang (at 0s)\n")
    assert diagnoser.cause() is None


def test_the_status_names_the_engine_and_an_older_state_still_opens():
    stored = State("mine", phase="start", alive=True, engine_title="SGLang").as_json()
    assert describe(parse_state(json.dumps(stored)), now=3).startswith("starting: starting SGLang, 3s")
    del stored["engine_title"]
    assert describe(parse_state(json.dumps(stored)), now=3).startswith("starting: starting vLLM, 3s")


def test_weights_that_do_not_fit_are_refused_in_its_name(tmp_path):
    text = RECIPE.replace("{repo: a/b}", "{repo: a/b, size_gb: 200}")
    [refusal] = plan(tmp_path, text, image=SEEN).findings
    assert (refusal.code, "SGLang may use" in refusal.message) == ("weights-do-not-fit", True)
