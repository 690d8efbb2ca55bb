"""No command repeats a secret, wherever the user has put it."""

from contextlib import suppress

import pytest

from sparkserve.cli.main import main

SECRET = "hunter2pwXY"


def printed(capsys, command):
    with suppress(SystemExit):
        main(command.split())
    text = "".join(capsys.readouterr())
    assert "<redacted>" in text, text
    return text


@pytest.mark.parametrize(
    "line",
    [
        "EXTRA_VLLM_ARGS=--api-key first-key1 {}",
        "EXTRA_VLLM_ARGS=--token {}",
        "EXTRA_VLLM_ARGS=api-key {}",
        "EXTRA_VLLM_ARGS=--additional-config.password {}",
        """EXTRA_VLLM_ARGS=--additional-config '{"apiKey":"{}"}'""",
        """EXTRA_VLLM_ARGS=--additional-config '{"Authorization":"Basic {}"}'""",
        "HF_ENDPOINT=me:{}@host",
        "CLUSTER_NODES=me:{}@a,b",
        "AUTHORIZATION={}",
        "MY_HEADER=x-api-key: {}",
    ],
)
def test_in_the_env_file(home, capsys, line):
    (home / "my.env").write_text(line.replace("{}", SECRET))
    for command in ("run --show-env --dry-run qwen3-4b", "show qwen3-4b"):
        assert SECRET not in printed(capsys, f"{command} --config {home}/my.env")


@pytest.mark.parametrize("more", ["args: {api-keys: SECRET}", "args: --api-key SECRET"])
def test_in_a_recipe(home, capsys, more):
    (home / "my.yaml").write_text("format: 1\nmodel: {repo: a/b}\n" + more.replace("SECRET", SECRET))
    assert SECRET not in printed(capsys, f"run --dry-run {home}/my.yaml")


@pytest.mark.parametrize(
    "command",
    [
        "run qwen3-4b --dry-run API_KEY={}",
        "list --json --api-key={}",
        "show https://me:{}@host/a.yaml",
        "hf_{}",
    ],
)
def test_on_the_command_line(home, capsys, command):
    assert SECRET not in printed(capsys, command.format(SECRET))


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: bad token hf_{}",
        "OSError: cannot reach http://me:{}@proxy/",
        "vllm: error: unrecognized arguments: --api-key {}",
    ],
)
def test_in_a_log(home, capsys, line):
    (home / "my.log").write_text(line.format(SECRET))
    assert SECRET not in printed(capsys, f"logs --explain {home}/my.log")
