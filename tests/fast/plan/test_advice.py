"""A printed fix, once applied, gives a set-up that works."""

import json
import re
import shlex
from pathlib import Path

import pytest

from sparkserve.cli.main import main
from sparkserve.flags import advice
from sparkserve.flags.table import locked_table
from sparkserve.plan.container_options import ContainerOptions, Volume
from sparkserve.recipes.catalogue import find_recipe
from sparkserve.settings.foreign_names import SETTING_FOR
from sparkserve.settings.resolve import GENERAL_SETTINGS
from sparkserve.settings.rules import HOST_VARIABLES
from tests.support.planning import codes, command, only, plan

INPUTS = Path(__file__).parents[2] / "data/failing-inputs"
BARE = "format: 1\nmodel: {repo: a/b}\n"


def given(name):
    return (INPUTS / name).read_text()


def fix_of(result):
    [finding] = result.findings
    return finding.fix


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        (
            """EXTRA_VLLM_ARGS="--override-generation-config '{"temperature": 0.5}'\"""",
            '{"temperature": 0.5}',
        ),
        ("""EXTRA_VLLM_ARGS='--override-generation-config {"temperature":0.5}'""", '{"temperature":0.5}'),
        ("""EXTRA_VLLM_ARGS='--override-generation-config '{"temperature": 0.5}''""", '{"temperature": 0.5}'),
        ("GPU_MEMORY_UTILIZATION=85%", "--gpu-memory-utilization 0.85"),
        ("GPU_MEMORY_UTILIZATION=0,85", "--gpu-memory-utilization 0.85"),
        ("MAX_MODEL_LEN=32,768", "--max-model-len 32768"),
        ('SERVED_MODEL_NAME=["a","b"]', "--served-model-name a b"),
        ("SERVED_MODEL_NAME=\u201cmine\u201d", "--served-model-name mine"),
        ("VLLM_PORT=8888", "--port 8888"),
        ("CONTEXT_LENGTH=4096", "--max-model-len 4096"),
        ("MAX_MODEL_LEN=${MAX_MODEL_LEN:-4096}", "--max-model-len 4096"),
        ('SERVED_MODEL_NAME=mine"', "--served-model-name mine "),
        ("MODEL_PATH=~/m", f"serve {Path.home()}/m"),
        ("MODEL_PATH='${HOME}/m'", f"serve {Path.home()}/m"),
        ("VLLM_USE_DEEP_GEMM=false", "VLLM_USE_DEEP_GEMM=0"),
        ("VLLM_LOG_LEVEL=DEBUG", "VLLM_LOGGING_LEVEL=DEBUG"),
        ("MEM_FRACTION_STATIC=0.8", "--gpu-memory-utilization 0.8"),
        ("VLLM_PORT=80", "--port 8000"),
        ("HOST=spark.local", "--host 127.0.0.1"),
        ("GPU_MEM=85", "--gpu-memory-utilization 0.8"),
    ],
)
def test_the_line_that_a_fix_prints_works(tmp_path, line, meant):
    written = re.search(r"[A-Z_]+=.*", fix_of(plan(tmp_path, BARE, env=line)))[0]
    result = plan(tmp_path, BARE, env=written)
    assert result.findings == ()
    assert meant in " ".join([command(result), *map("=".join, result.launch.nodes[0].env.items())])


@pytest.mark.parametrize("name", ["before.env", "after.env"])
def test_a_cache_under_home_leads_to_the_home_folder(tmp_path, name):
    refused = plan(tmp_path, env=given(f"home-in-env/{name}"))
    assert not refused.ok
    result = plan(tmp_path, env=fix_of(refused).partition("Write ")[2])
    assert (result.findings, result.launch.host_env["HF_HOME"]) == ((), "~/.cache/huggingface")


def test_a_relative_cache_is_refused(tmp_path):
    assert "Write HF_HOME=/" in only(plan(tmp_path, env="HF_HOME=hf"), "bad-setting")


def test_a_cache_one_level_off_leads_to_its_models(tmp_path):
    (tmp_path / "hub/models--a--b").mkdir(parents=True)
    for line in (f"HF_HOME={tmp_path}/hub", f"HF_HUB_CACHE={tmp_path}"):
        assert fix_of(plan(tmp_path, env=line)) == f"Write HF_HUB_CACHE={tmp_path}/hub"
    assert plan(tmp_path, env=f"HF_HUB_CACHE={tmp_path}/hub\nHF_HOME={tmp_path}").findings == ()


@pytest.mark.parametrize(
    "line",
    ["HF_HOME={}/.env", "HF_HOME=%USERPROFILE%/hf", "HF_HOME=~no-such-user/hf", "TRITON_CACHE_DIR='$HOME/c'"],
)
def test_a_cache_that_is_no_folder_is_refused(tmp_path, line):
    only(plan(tmp_path, env=line.format(tmp_path)), "bad-setting")


VALUES = {
    "--chat-template-kwargs": '{"a":1}',
    "--speculative-draft-model-path": "a/draft",
    "--rope-scaling": '{"rope_type":"yarn","factor":4.0}',
    "--override-pooler-config": '{"use_activation":true}',
    "--guided-decoding-backend": "xgrammar",
    "--speculative-model": "a/draft",
    "--mem-fraction-static": "0.7",
    "--speculative-method": "mtp",
    "--json-model-override-args": '{"a":1}',
    "--moe-runner-backend": "triton",
    "VLLM_ATTENTION_BACKEND": "FLASHINFER",
    "VLLM_NVFP4_GEMM_BACKEND": "flashinfer-cutlass",
    "VLLM_ALL2ALL_BACKEND": "allgather_reducescatter",
    "VLLM_FLASH_ATTN_VERSION": "2",
    "VLLM_USE_TRTLLM_ATTENTION": "0",
    "VLLM_TORCH_PROFILER_DIR": "/tmp/profile",
}


@pytest.mark.parametrize(("old", "new"), advice._RENAMED_FLAGS.items())
def test_each_removed_flag_gets_a_spelling_that_works(tmp_path, old, new):
    words = [*old.split(), *([VALUES.get(old, "1")] if "VALUE" in new else [])]
    refused = plan(tmp_path, BARE, after=words)
    assert codes(refused) == ["unknown-flag"]
    flags = fix_of(refused).split("`")[1]
    if flags.startswith("--speculative-config"):
        flags += " --spec-method mtp"
    assert plan(tmp_path, BARE, after=shlex.split(flags)).findings == ()


@pytest.mark.parametrize("old", advice._VARIABLES)
def test_each_removed_variable_gets_flags_that_work(tmp_path, old):
    fix = fix_of(plan(tmp_path, BARE, env=old if "=" in old else f"{old}={VALUES[old]}"))
    assert plan(tmp_path, BARE, env=f"EXTRA_VLLM_ARGS={fix.split('`')[1]}").findings == ()


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("KV_CACHE_DTYPE=fp8", "--kv-cache-dtype fp8"),
        ("VLLM_KV_CACHE_DTYPE=fp8", "--kv-cache-dtype fp8"),
        ("VLLM_ENABLE_PREFIX_CACHING=0", "--no-enable-prefix-caching"),
        ("ENFORCE_EAGER=true", "--enforce-eager"),
        ("GUIDED_DECODING_BACKEND=xgrammar", "--structured-outputs-config.backend xgrammar"),
        ("VLLM_ATTENTION_BACKEND=TRITON_ATTN_VLLM_V1", "--attention-backend TRITON_ATTN"),
    ],
)
def test_a_variable_that_is_named_like_a_flag_gets_that_flag(tmp_path, line, flags):
    assert fix_of(plan(tmp_path, BARE, env=line)).split("`")[1] == flags
    assert plan(tmp_path, BARE, env=f"EXTRA_VLLM_ARGS={flags}").findings == ()


@pytest.mark.parametrize(
    "line",
    [
        *("VLLM_ATTENTION_BACKEND=XFORMERS", "VLLM_NVFP4_GEMM_BACKEND=vllm", "MASTER_ADDR=192.0.2.1"),
        *("VLLM_USE_FLASHINFER=1", "VLLM_USE_DEEP_GEM=maybe", "MAX_NUM_SEQ=true", "MASTER_HOST=spark1"),
    ],
)
def test_no_advice_for_a_variable_leads_to_a_refusal_or_another_feature(tmp_path, line):
    assert not re.search("Did you mean|EXTRA_VLLM_ARGS", fix_of(plan(tmp_path, BARE, env=line)))


@pytest.mark.parametrize("flag", advice._RENAMED_VALUES)
def test_each_renamed_value_gets_one_that_works(tmp_path, flag):
    for old in advice._RENAMED_VALUES[flag]:
        words = fix_of(plan(tmp_path, BARE, after=[flag, old])).split("`")[1].split()
        assert plan(tmp_path, BARE, after=words).findings == ()


def test_an_earlier_form_of_a_json_flag_gets_todays(tmp_path):
    written = fix_of(plan(tmp_path, BARE, after=["--limit-mm-per-prompt", "image=4,video=0"])).split("`")[1]
    result = plan(tmp_path, BARE, env=f"EXTRA_VLLM_ARGS=--limit-mm-per-prompt {written}")
    assert '{"image": 4, "video": 0}' in result.accepted().nodes[0].argv


def test_a_share_in_percent_on_the_command_line_gets_that_share(capsys):
    assert main(["run", "qwen3-4b", "--dry-run", "--gpu-mem", "85%"]) == 1
    assert re.search(r"fix: Write \S+[ =]0\.85\n", capsys.readouterr().err)


def test_the_tables_name_only_what_is_gone_and_settings_that_exist():
    assert not advice._DROPPED_FLAGS.keys() & locked_table().spellings.keys()
    settings = GENERAL_SETTINGS | HOST_VARIABLES | {"MAX_MODEL_LEN"}
    assert not SETTING_FOR.keys() & settings
    flags = {f"--{name.lower().replace('_', '-')}" for name in set(SETTING_FOR.values()) - settings}
    assert flags <= locked_table().spellings.keys()


@pytest.mark.parametrize(
    ("typed", "wrong"),
    [
        ("--max-model-length 4096", "--max-model-length"),
        ("--enable-prefix-cahcing", "--enable-prefix-cahcing"),
        ("--max-batched-tokens 512", "--max-batched-tokens"),
        ("--attention-backend FLASHINFRE", "FLASHINFRE"),
        ('--speculative-config {"method":"ngramm","num_speculative_tokens":3}', "ngramm"),
        ('--compilation-config {"cudagraph_mode":"PEICEWISE"}', "PEICEWISE"),
        ('--override-generation-config {"temprature":0.5}', "temprature"),
        ('--override-generation-config {"max_tokens":100}', "max_tokens"),
        ('--hf-overrides {"rope_parameters":{"rope_type":"yran"}}', "yran"),
    ],
)
def test_a_guess_works(tmp_path, typed, wrong):
    guess = re.fullmatch(r"Did you mean (.*)\?", fix_of(plan(tmp_path, BARE, after=typed.split())))[1]
    assert plan(tmp_path, BARE, after=typed.replace(wrong, guess).split()).findings == ()


@pytest.mark.parametrize(
    "typed",
    [
        *("--sead random", "--enable-lorra yes", "--lora-extra-backend x", "--attention-backend XPU_MLA"),
        *("--enable-metrics", "--tool-call-parser qwen", "--moe-backend flashinfer", "--quantization auto"),
        *("--attention-backend FLASH", "--tool-call-parser glm4"),
    ],
)
def test_no_guess_is_made_that_would_not_work(tmp_path, typed):
    assert "Did you mean" not in fix_of(plan(tmp_path, BARE, after=typed.split()))


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ('-sc {"method":"ngram","num_speculative_tokens":"many"}', "wrong type for num_speculative_tokens"),
        ('-sc {"method":"ngram","num_speculative_tokens":0}', "above 0"),
        ('-sc {"method":"ngram"}', "lacks num_speculative_tokens"),
        ('-sc {"num_speculative_tokens":3}', "neither a method nor a model"),
        ('-sc {"method":"MTP"}', "Did you mean mtp?"),
        ('-sc {"method":3}', "unknown method"),
        ('-sc {"method":"mtp","moe_backend":"tritn"}', "Did you mean triton?"),
        ('-sc {"method":"mtp","tensor_parallel_size":1}', "Write draft_tensor_parallel_size"),
        ('-cc {"level":3}', "Write mode"),
        ('-cc {"cudagraph_capture_sizes":"1,2"}', "a list"),
        ('-cc {"pass_config":{"enable_fusion":true}}', "fuse_norm_quant"),
        ('--override-generation-config {"temperature":"0.6"}', "without quotes"),
        ('--default-chat-template-kwargs {"a":False}', "as JSON spells them"),
        ("--default-chat-template-kwargs [1]", "not a JSON object"),
        ("--hf-overrides word", "not a JSON object"),
        ("--max-num-seqs 64 --max-num-batched-tokens 16", "MAX_NUM_BATCHED_TOKENS=64"),
        ("--block-size 0", "below 1"),
        ('-sc {"method":"draft_model","num_speculative_tokens":3}', "names no draft model"),
        ('-sc {"model":"https://huggingface.co/a/b"}', "Write ORG/NAME"),
        ('-sc {"method":"mtp","prompt_lookup_min":5,"prompt_lookup_max":2}', "above its prompt_lookup_max"),
        ('--override-generation-config {"top_p":95}', "from 0 to 1"),
        ('--limit-mm-per-prompt {"image":"4"}', "no count for image"),
        ('--hf-overrides {"rope_parameters":{"factor":"4"}}', "text for factor"),
        ('--hf-overrides {"architectures":"A"}', "a list"),
    ],
)
def test_a_value_that_would_stop_the_engine_is_refused(tmp_path, typed, said):
    [finding] = plan(tmp_path, BARE, after=typed.split()).findings
    assert finding.level == "error"
    assert said in str(finding)


@pytest.mark.parametrize(
    ("line", "working"),
    [
        ("VLLM_WORKER_MULTIPROC_METHOD=spwan", "spawn"),
        ("VLLM_LOGGING_LEVEL=verbose", "DEBUG"),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:true", "expandable_segments:True"),
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments=True", "expandable_segments:True"),
        ("MAX_JOBS=many", "1"),
    ],
)
def test_a_variable_that_would_stop_the_engine_gets_a_value_that_works(tmp_path, line, working):
    assert working in only(plan(tmp_path, BARE, env=line), "bad-setting").partition("fix:")[2]
    assert plan(tmp_path, BARE, env=f"{line.partition('=')[0]}={working}").findings == ()


def test_a_variable_that_hides_the_gpu_is_warned_of(tmp_path):
    only(plan(tmp_path, BARE, env="CUDA_VISIBLE_DEVICES=1"), "bad-setting", "warning")
    assert plan(tmp_path, BARE, env="CUDA_VISIBLE_DEVICES=0,1").findings == ()


def test_a_path_in_a_variable_must_reach_the_engine(tmp_path):
    missing = plan(tmp_path, BARE, env="VLLM_LOGGING_CONFIG_PATH=/no/such.json", look_at_paths=True)
    only(missing, "missing-file", "warning")
    asked = {"env": f"TRITON_CACHE_DIR={tmp_path}", "look_at_paths": True}
    mount = re.search(r"-v (\S+),", only(plan(tmp_path, BARE, **asked), "unmounted-path", "warning"))[1]
    mounted = ContainerOptions(volumes=(Volume.parse(mount),))
    assert plan(tmp_path, BARE, container=mounted, **asked).findings == ()
    assert plan(tmp_path, BARE, image="no-docker", **asked).findings == ()


def test_the_hub_caches_folder_leads_to_its_snapshot(tmp_path):
    folder = INPUTS / "cache-folder-as-model/models--example--model"
    fix = fix_of(plan(tmp_path, env=f"MODEL_PATH={folder}", look_at_paths=True))
    assert fix == f"Write MODEL_PATH={folder}/snapshots/abc"
    assert plan(tmp_path, env=fix.removeprefix("Write "), look_at_paths=True).findings == ()
    assert "does not exist" in only(
        plan(tmp_path, env="MODEL_PATH=/no/such", look_at_paths=True), "checkpoint-missing"
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--chat-template ./thing",
        "--enable-lora --lora-modules sql={}",
        '--enable-lora --lora-modules {"name":"sql","path":"{}"}',
        '--speculative-config {"model":"{}"}',
        "--tokenizer {}",
        "--allowed-local-media-path {}",
    ],
)
def test_a_named_path_must_exist(tmp_path, flags):
    words = flags.replace("{}", str(tmp_path / "thing")).split()
    only(plan(tmp_path, BARE, after=words, look_at_paths=True), "missing-file")
    (tmp_path / "thing").touch()
    assert plan(tmp_path, BARE, after=words, look_at_paths=True, image="no-docker").findings == ()


def test_a_folder_that_a_container_lacks_gets_its_mount(tmp_path):
    asked = {"after": ["--tokenizer", str(tmp_path)], "look_at_paths": True}
    assert f"-v {tmp_path}:{tmp_path}:ro" in only(plan(tmp_path, BARE, **asked), "unmounted-path", "warning")
    mounted = ContainerOptions(volumes=(Volume(str(tmp_path), str(tmp_path)),))
    assert plan(tmp_path, BARE, container=mounted, **asked).findings == ()


def test_an_override_file_may_supply_a_path(tmp_path):
    (tmp_path / "compose.override.yaml").touch()
    only(
        plan(tmp_path, BARE, after=["--tokenizer", "/no/such"], look_at_paths=True), "missing-file", "warning"
    )


def test_a_file_is_not_taken_for_a_folder_nor_a_folder_for_a_file(tmp_path):
    (tmp_path / "config.json").touch()
    result = plan(tmp_path, env=f"MODEL_PATH={tmp_path}/config.json", look_at_paths=True)
    assert fix_of(result) == f"Write MODEL_PATH={tmp_path}"
    only(
        plan(tmp_path, env=f"EXTRA_VLLM_ARGS=--chat-template {tmp_path}", look_at_paths=True), "missing-file"
    )


def test_a_mount_supplies_a_path(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    mounted = ContainerOptions(volumes=(Volume(str(tmp_path), "/model"),))
    assert plan(tmp_path, given("volumes-key/recipe.yaml"), container=mounted, look_at_paths=True).ok


@pytest.mark.parametrize(
    "place", ["work/spark-vllm-docker", "home/.cache/sparkrun/registries/eugr", "listed"]
)
def test_a_mod_of_eugrs_is_found(tmp_path, monkeypatch, place):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (work := tmp_path / "work").mkdir()
    (mod := tmp_path / place / "mods/fix-qwen3-coder-next").mkdir(parents=True)
    (mod / "run.sh").touch()
    result = plan(work, given("mod-from-eugr/recipe.yaml"), env=f"MODS_PATH=/no/such:{tmp_path}/listed")
    assert result.accepted().recipe.script_mods == [str(mod)]


@pytest.mark.parametrize(
    "page",
    ["https://huggingface.co/Qwen/Qwen3-4B", "hf://Qwen/Qwen3-4B", "huggingface.co/Qwen/Qwen3-4B/tree/main"],
)
def test_a_pages_address_gets_the_line_to_write(tmp_path, page):
    line = fix_of(plan(tmp_path, f"format: 1\nmodel:\n  repo: {page}\n")).split("`")[1]
    assert plan(tmp_path, f"format: 1\nmodel:\n  {line}\n").accepted().nodes[0].argv[2] == "Qwen/Qwen3-4B"


@pytest.mark.parametrize(
    "model",
    [
        {"repo": "../../x"},
        {"repo": "a/b/c"},
        {"repo": "a/b-GGUF:Q4_K_M"},
        {"repo": "a/b", "revision": "../x"},
    ],
)
def test_a_name_that_the_hub_cannot_have_is_refused(tmp_path, model):
    assert "line 2" in only(plan(tmp_path, f"format: 1\nmodel: {json.dumps(model)}\n"), "bad-recipe")


def test_the_start_of_several_recipes_names_offers_them_all(tmp_path):
    fix = fix_of(plan(tmp_path, "deepseek-v4-flash"))
    offered = re.search(r"Did you mean (.*)\?", fix)[1].split(", ")
    assert {"deepseek-v4-flash-2x", "deepseek-v4-flash-exl3-k2"} <= {
        find_recipe(n, tmp_path).stem for n in offered
    }


def test_a_lock_with_another_vllm_makes_the_table_and_the_mods_stale(tmp_path, monkeypatch):
    (tmp_path / "wheels.lock").write_text("vllm==9.9.9 \\\n  --hash=sha256:00\n")
    monkeypatch.setattr("sparkserve.plan.planner.project_root", lambda: tmp_path)
    assert codes(plan(tmp_path, "demo")) == ["mod-version", "stale-flag-table"]
