import codecs
import json

import pytest

from sparkserve.settings.envfile import parse_env
from tests.support.planning import ARCH, codes, command, only, plan

SECRET = "s3cret-t0ken-value"


def test_the_command_line_beats_the_file_which_beats_the_shell_and_the_recipe(tmp_path):
    result = plan(
        tmp_path,
        env="MAX_NUM_SEQS=2\nMAX_MODEL_LEN=1000\n",
        e={"MAX_NUM_SEQS": "3"},
        inherited=ARCH | {"MAX_MODEL_LEN": "2000", "PORT": "9000"},
    )
    assert "MAX_MODEL_LEN=1000 (.env, line 2) is used" in only(result, "shadowed-env", "warning")
    assert "--max-model-len 1000 --gpu-memory-utilization 0.3 --max-num-seqs 3 " in command(result)
    assert result.launch.url == "http://127.0.0.1:9000"


@pytest.mark.parametrize(
    "saved",
    [
        b"RECIPE=demo\r\nPORT=9001\r\n",
        codecs.BOM_UTF8 + b"RECIPE=demo\nPORT=9001\n",
        b"  RECIPE = demo  \n\n\texport PORT='9001' # why\n",
        b'RECIPE="demo"\nPORT=" 9001 "\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    result = plan(tmp_path, None, env=saved)
    assert (result.name, result.launch.port, result.findings) == ("demo", 9001, ())


@pytest.mark.parametrize(
    "saved", [b"RECIPE=demo\rPORT=9001", "RECIPE=demo\r\nPORT=9001\r\n".encode("utf-16")]
)
def test_a_file_that_compose_cannot_read_is_read_with_a_warning(tmp_path, saved):
    result = plan(tmp_path, None, env=saved)
    assert (result.name, result.launch.port) == ("demo", 9001)
    assert "Save it as UTF-8" in only(result, "ambiguous-env", "warning")


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("A=$B", "ambiguous-env"),
        ('A="${B:-x}"', "ambiguous-env"),
        ("A=p$$w", "ambiguous-env"),
        ("A=x\t# c", "ambiguous-env"),
        (r"A='a\\b'", "ambiguous-env"),
        ('A="{"m":"mtp"}"', "bad-env-line"),
        ("A='open", "bad-env-line"),
        ("A: 1", "bad-env-line"),
        ("A", "bad-env-line"),
        ("A=\u201cx\u201d", "pasted-punctuation"),
    ],
)
def test_a_line_that_readers_disagree_on_is_named(line, code):
    entries, findings = parse_env(f"OK=1\n\n{line}\n", ".env")
    assert [entry.name for entry in entries] == ["OK"]
    assert [finding.code for finding in findings] == [code]
    assert ".env, line 3" in findings[0].message


def test_shell_syntax_stays_text(tmp_path):
    result = plan(tmp_path, env="NOTE=a; $(x) `y`\nEXTRA_VLLM_ARGS=--chat-template '; $(x)'\nB='${NOTE}'\n")
    node = result.launch.nodes[0]
    assert (node.env["NOTE"], node.env["B"], node.argv[-1]) == ("a; $(x) `y`", "${NOTE}", "; $(x)")


@pytest.mark.parametrize(
    ("line", "code", "expected"),
    [
        ("MAX_MODEL_LENGTH=4096", "misspelt-setting", "Did you mean MAX_MODEL_LEN?"),
        ("max_model_len=4096", "misspelt-setting", "Did you mean MAX_MODEL_LEN?"),
        ("KV_CACHE_DTYPE=fp8", "misspelt-setting", "add `--kv-cache-dtype fp8` to EXTRA_VLLM_ARGS"),
        ("GPU_MEMORY_UTILIZATION=0.5", "unused-setting", "demo does not use"),
        ("VLLM_USE_B12X_MOE=1", "unknown-env", "does not read"),
        ("VLLM_HOST_IPP=1", "unknown-env", "Did you mean VLLM_HOST_IP?"),
        ("PORT=9000\nPORT=9001", "duplicate-env", "line 2"),
        ("BIND_ADDRESS=0.0.0.0", "open-port", "API_KEY"),
    ],
)
def test_warnings(tmp_path, line, code, expected):
    result = plan(tmp_path, "demo", env=line)
    assert expected in only(result, code, "warning")
    assert result.ok


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("PORT=http", "bad-setting"),
        ("PORT=70000", "bad-setting"),
        ("BIND_ADDRESS=1.2.3", "bad-setting"),
        ("MODEL_PATH=models/x", "bad-setting"),
        ("CLUSTER_NODES=-oProxyCommand=x", "bad-setting"),
        ("MAX_MODEL_LEN=32,768", "bad-setting"),
        ("GPU_MEMORY_UTILIZATION=0,85", "bad-setting"),
        ("HANG_TIMEOUT=soon", "bad-setting"),
        ("MAX_NUM_SEQS=0", "bad-value"),
        ("VLLM_MARLIN_INPUT_DTYPE=fp8", "removed-env"),
        ("VLLM_USE_V2_MODEL_RUNNER=0", "removed-env"),
    ],
)
def test_a_bad_value_is_named_with_its_line(tmp_path, line, code):
    text = only(plan(tmp_path, env=line), code)
    assert line.partition("=")[0] in text
    assert ".env, line 1" in text


def test_a_local_folder_is_served_under_the_recipes_name(tmp_path):
    result = plan(tmp_path, env="MODEL_PATH=/data/my model")
    assert result.launch.nodes[0].argv[2:5] == (
        "/data/my model",
        "--served-model-name",
        result.launch.recipe.model.repo,
    )
    assert "--revision" not in command(result)


def test_several_served_names(tmp_path):
    assert "--served-model-name a b --host" in command(plan(tmp_path, env="SERVED_MODEL_NAME=a, b"))


def test_the_key_travels_in_the_environment(tmp_path):
    for result in (plan(tmp_path, after=["--api-key", SECRET]), plan(tmp_path, env=f"API_KEY={SECRET}")):
        assert result.launch.api_key == SECRET
        assert SECRET not in command(result)
        assert "--middleware sparkserve.container.access." in command(result)


@pytest.mark.parametrize(
    "env",
    [
        "API_KEY={0}\nHF_TOKEN={0}x\nAWS_SECRET_ACCESS_KEY={0}y",
        "API_KEY={0}\nAPI_KEY={0}2",
        "API_KEY={0}\u00e9",
        "API_KEY={0}$x",
        "API_KEY='{0}",
        "API_KEY=\u201c{0}\u201d",
        "APIKEY={0}",
        "VLLM_API_KEY={0}",
        "{0}",
        "HTTPS_PROXY=http://me:{0}@proxy.invalid",
        "EXTRA_VLLM_ARGS=--api-key {0}",
        "EXTRA_VLLM_ARGS=--hf_token={0} more",
        "EXTRA_VLLM_ARGS=--api-key '{0}",
        "EXTRA_VLLM_ARGS=--apikey {0}",
        "EXTRA_VLLM_ARGS=--seed 1\nEXTRA_VLLM_ARGS=--api-key {0}",
    ],
)
def test_no_secret_is_printed(tmp_path, env):
    result = plan(tmp_path, env=env.format(SECRET))
    assert SECRET not in json.dumps(result.as_json()) + repr(result)


def test_token_counts_are_not_secrets(tmp_path):
    result = plan(tmp_path, env="VLLM_X_MAX_TOKENS=1234567")
    assert result.as_json()["nodes"][0]["env"]["VLLM_X_MAX_TOKENS"] == "1234567"


def test_an_oversized_or_unreadable_file_is_refused(tmp_path):
    assert codes(plan(tmp_path, env="A=" + "x" * 1_000_000)) == ["file-too-large"]
    assert codes(plan(tmp_path, env="A=1\n" * 3000)) == ["file-too-large"]
    assert "line 2" in only(plan(tmp_path, env=b"A=1\nB=caf\xe9\n"), "bad-encoding")
