import json

import pytest

from tests.support.planning import ARCH, codes, command, only, plan

SPECULATIVE = """format: 1
model: {repo: org/model}
settings: {DRAFT_TOKENS: 5}
args:
  speculative-config: {method: mtp, num_speculative_tokens: "{{ DRAFT_TOKENS }}"}
  kv-cache-dtype: fp8
  block-size: 256
essential: [block_size]
"""


def test_the_starter_runs_when_nothing_is_set(tmp_path):
    result = plan(tmp_path, None)
    assert result.findings == ()
    assert command(result) == (
        "vllm serve Qwen/Qwen3-4B-Instruct-2507 --revision cdbee75f17c01a7cc42f958dc650907174af0554 "
        "--enable-prefix-caching --enable-prompt-tokens-details --enable-auto-tool-choice "
        "--tool-call-parser hermes --max-model-len 32768 --gpu-memory-utilization 0.3 --max-num-seqs 16 "
        "--max-num-batched-tokens 8192 --host 127.0.0.1 --port 8000"
    )


@pytest.mark.parametrize("value", ["", "  ", "''", '" "', " # later"])
def test_an_empty_setting_is_named_with_its_line(tmp_path, value):
    text = only(plan(tmp_path, env=f"# notes\n\nPORT=9000\nMAX_NUM_SEQS={value}\n"), "empty-env")
    assert "MAX_NUM_SEQS is empty (.env, line 4)" in text


def test_empty_values_from_every_source_are_reported_together(tmp_path):
    result = plan(
        tmp_path,
        "format: 1\nmodel: {repo: a/b}\nenv:\n  FROM_RECIPE: ''\n",
        env="FROM_FILE=\n",
        e={"FROM_OPTION": " "},
        inherited=ARCH | {"NCCL_IB_GID_INDEX": "", "LS_COLORS": ""},
    )
    assert codes(result) == ["empty-env"] * 4
    names = {finding.message.split()[0] for finding in result.findings}
    assert names == {"FROM_RECIPE", "FROM_FILE", "FROM_OPTION", "NCCL_IB_GID_INDEX"}


def test_a_deliberate_empty_value_reaches_the_engine(tmp_path):
    result = plan(tmp_path, env="CUDA_VISIBLE_DEVICES=\nALLOW_EMPTY_ENV=OTHER, CUDA_VISIBLE_DEVICES\n")
    assert result.findings == ()
    assert result.launch.nodes[0].env["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize("recipe", ["demo", "qwen3-4b"])
@pytest.mark.parametrize(
    ("inherited", "env", "code"),
    [
        ({}, "", "wrong-arch"),
        ({"CUTE_DSL_ARCH": "sm_120"}, "", "wrong-arch"),
        (ARCH, "CUTE_DSL_ARCH=sm_121", "wrong-arch"),
        (ARCH, "CUTE_DSL_ARCH=\nALLOW_EMPTY_ENV=CUTE_DSL_ARCH", "empty-env"),
    ],
)
def test_the_architecture_must_be_sm_121a(tmp_path, recipe, inherited, env, code):
    assert "Set CUTE_DSL_ARCH=sm_121a" in only(plan(tmp_path, recipe, inherited=inherited, env=env), code)


@pytest.mark.parametrize(
    ("extra", "advice"),
    [
        ("--tool-call-parser deepseek_v3", "The model needs this value"),
        ("--tool_call_parser=hermes", "The model needs this value"),
        ("--gpu-mem 0.5", "GPU_MEMORY_UTILIZATION=0.5"),
        ("--device-memory-utilization=0.5", "GPU_MEMORY_UTILIZATION=0.5"),
        ("--max_model_len 8K", "MAX_MODEL_LEN=8K"),
        ("--no-enable-prefix-caching", "after --"),
        ("--disable-prefix-caching", "after --"),
        ("--port 9000", "PORT=9000"),
        ("--config more.yaml", "MAX_NUM_SEQS=2"),
        ("--config=more.yaml", "more.yaml, line 2"),
    ],
)
def test_extra_arguments_cannot_override(tmp_path, extra, advice):
    (tmp_path / "more.yaml").write_text("seed: 1\nmax_num_seqs: 2\n")
    result = plan(tmp_path, env=f"EXTRA_VLLM_ARGS={extra}")
    assert advice in only(result, "extra-args-override")
    assert "--tool-call-parser hermes --max-model-len 32768 --gpu-memory-utilization 0.3 " in command(result)


@pytest.mark.parametrize("extra", ["-sc.num_speculative_tokens 3", "--speculative_config.method=ngram"])
def test_a_dotted_key_would_erase_the_recipes_json(tmp_path, extra):
    text = only(plan(tmp_path, SPECULATIVE, e={"EXTRA_VLLM_ARGS": extra}), "extra-args-override")
    assert "would erase" in text
    assert "Set DRAFT_TOKENS instead" in text


def test_extra_arguments_are_added_under_their_full_names(tmp_path):
    extra = "-O3 --seed=-1 --disable_chunked_prefill -cc.mode 0 -cc.custom_ops+ all,-a -qfp8"
    result = plan(tmp_path, e={"EXTRA_VLLM_ARGS": extra})
    assert result.findings == ()
    assert command(result).endswith(
        "--optimization-level 3 --seed -1 --no-enable-chunked-prefill "
        '--compilation-config {"mode": 0, "custom_ops": ["all", "-a"]} --quantization fp8'
    )


def test_arguments_after_the_dashes_replace_with_a_warning(tmp_path):
    result = plan(tmp_path, SPECULATIVE, after=["--kv_cache_dtype=auto"])
    assert "--kv-cache-dtype auto (after --) replaces --kv-cache-dtype fp8" in only(
        result, "flag-replaced", "warning"
    )
    assert command(result).count("--kv-cache-dtype") == 1
    assert "--kv-cache-dtype auto" in command(result)


def test_a_dotted_key_after_the_dashes_changes_that_key_alone(tmp_path):
    argv = plan(tmp_path, SPECULATIVE, after=["-sc.num_speculative_tokens", "2"]).launch.nodes[0].argv
    config = json.loads(argv[argv.index("--speculative-config") + 1])
    assert config == {"method": "mtp", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("recipe", "after"), [("qwen3-4b", ["--tool-call-p", "pythonic"]), (SPECULATIVE, ["--block-size", "64"])]
)
def test_an_essential_flag_cannot_be_replaced(tmp_path, recipe, after):
    result = plan(tmp_path, recipe, after=after)
    assert after[1] in only(result, "essential-flag")
    assert after[1] not in result.launch.nodes[0].argv
