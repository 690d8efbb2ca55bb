import pytest

from tests.support.planning import codes, only, plan


def model(repo):
    return f"format: 1\nmodel: {{repo: {repo}}}\n"


@pytest.mark.parametrize(
    ("extra", "code", "expected"),
    [
        ("--enforce-egaer", "unknown-flag", "Did you mean --enforce-eager?"),
        ("--max-num 3", "ambiguous-flag", "--max-num-seqs"),
        ("--seed one", "bad-value", "whole number"),
        ("--seed", "missing-value", "--seed VALUE"),
        ("--enforce-eager=false", "bad-value", "--no-enforce-eager"),
        ("--dtype bfloat", "bad-choice", "bfloat16"),
        ("--reasoning-parser qwen", "bad-choice", "qwen3"),
        ("--hf-overrides '{a: 1}'", "bad-json", "double quotes"),
        ("--hf-overrides '{\"a\": 1'", "bad-json", "JSON"),
        (
            '--kernel-config {"moe_backend":"auto"}',
            "bad-json",
            """EXTRA_VLLM_ARGS=--kernel-config '{"moe_backend":"auto"}'""",
        ),
        ("-sc.num_speculative_token 3", "unknown-json-key", "num_speculative_tokens"),
        ("-cc.mod 3", "unknown-json-key", "Did you mean mode?"),
        ("\u2014enforce-eager", "pasted-punctuation", "--enforce-eager"),
        ("\u2013seed 1", "pasted-punctuation", "--seed"),
        ("--seed\u00a01", "pasted-punctuation", "invisible"),
        ("-sc '{\u201cmethod\u201d: \u201cmtp\u201d}'", "pasted-punctuation", "curly"),
        ("--seed 1 --seed=2", "duplicate-flag", "Keep one"),
        ("--chat-template 'open", "bad-quoting", "Close every quote"),
        ("--chat-template ''", "empty-value", "--chat-template"),
        ("--seed 1 ; $(x)", "stray-argument", "; $(x)"),
        ("--nnodes 2", "reserved-flag", "CLUSTER_NODES"),
        ("--config absent.yaml", "unreadable-file", "absent.yaml"),
        ("--enable-auto-tool-choice", "flag-conflict", "--tool-call-parser"),
        ("--mxfp4-backend CUTLASS", "unknown-flag", "only a fork"),
        ("--engram-config.table_memory disk", "unknown-json-key", "only a fork"),
    ],
)
def test_a_bad_flag_is_named_with_its_fix(tmp_path, extra, code, expected):
    assert expected in only(plan(tmp_path, model("a/b"), e={"EXTRA_VLLM_ARGS": extra}), code)


@pytest.mark.parametrize(
    ("repo", "extra", "instead"),
    [
        ("x/DeepSeek-V4-Flash", "--kv-cache-dtype nvfp4", "Use fp8"),
        ("x/DeepSeek-V3.2", "--kv-cache-dtype nvfp4_ds_mla", "Use fp8"),
        ("x/DeepSeek-V4-Flash", "--moe-backend flashinfer-b12x", "Use b12x"),
        ("x/DeepSeek-V4-Flash", "--attention-backend B12X_MLA_SPARSE", "Remove the flag"),
        ("openai/gpt-oss-120b", "--attention-backend b12x", "TRITON_ATTN"),
        ("x/MiniMax-M3-GPTQ", "--kv-cache-dtype nvfp4", "minimax-m3-nvfp4-2x"),
        ("x/MiniMax-M3-GPTQ", "--kv-cache-dtype kvarn_k4v2_g128", "minimax-m3-kvarn-2x"),
        ("a/b", "--kv-cache-dtype kvarn_k4v2_g128", "add packed-kv"),
        ("x/MiniMax-M3-GPTQ", "-ac.indexer_kv_dtype nvfp4", "fp8"),
        ("a/b", "--distributed-executor-backend ray", "own executor"),
    ],
)
def test_flags_that_parse_and_then_fail_on_a_spark(tmp_path, repo, extra, instead):
    assert instead in only(plan(tmp_path, model(repo), e={"EXTRA_VLLM_ARGS": extra}), "fails-on-spark")


def test_the_forks_name_for_deepseek_v4s_cache_runs_as_fp8(tmp_path):
    result = plan(tmp_path, model("x/DeepSeek-V4-Flash"), after=["--kv-cache-dtype", "nvfp4_ds_mla"])
    assert "runs as fp8" in only(result, "cache-renamed", "warning")
    assert result.launch.nodes[0].argv[-2:] == ("--kv-cache-dtype", "fp8")


@pytest.mark.parametrize(
    "extra",
    [
        "--moe-backend flashinfer_b12x",
        "--attention-backend flashinfer",
        "--reasoning-parser mine --reasoning-parser-plugin mine.py",
        "--chat-template 'He said \u201chello\u201d \u2014 twice'",
        "--seed 1 \\\n --enforce-eager",
    ],
)
def test_sound_flags_pass(tmp_path, extra):
    assert codes(plan(tmp_path, model("a/b"), e={"EXTRA_VLLM_ARGS": extra})) == []


def test_what_an_earlier_vllm_took_still_plans_with_a_warning(tmp_path):
    result = plan(tmp_path, model("a/b"), e={"EXTRA_VLLM_ARGS": "--linear-backend exllama"})
    assert "left out" in only(result, "dropped-choice", "warning")
    assert "--linear-backend" not in result.launch.nodes[0].argv
    result = plan(tmp_path, model("a/b"), e={"VLLM_LOOPBACK_IP": "127.0.0.1"})
    assert "does not read" in only(result, "unknown-env", "warning")


def test_a_value_that_starts_with_a_dash_stays_a_value(tmp_path):
    result = plan(tmp_path, model("a/b"), e={"SERVED_MODEL_NAME": "--enforce-eager"})
    assert "--served-model-name=--enforce-eager" in result.launch.nodes[0].argv
