"""Starts that cannot succeed, in the real container."""

import os

import pytest

from tests.support.contained import ordinary_user


@pytest.fixture(scope="module")
def user(demo_image):
    with ordinary_user() as user:
        yield user


def test_a_boot_that_cannot_succeed_is_tried_once_explained_and_keeps_its_log(user):
    """The demo's model was made for 8,192 tokens, which with this flag only vLLM finds out."""
    refusal = user.start("--", "--config-format=hf", MAX_MODEL_LEN=100_000, status=1).stderr
    assert "[length-beyond-model]" in refusal
    assert "MAX_MODEL_LEN=8192" in refusal
    user.becomes("unhealthy")
    details = user.inspect()
    assert "MAX_MODEL_LEN=8192" in details["State"]["Health"]["Log"][-1]["Output"]
    assert (details["State"]["Running"], details["RestartCount"]) == (True, 0)
    assert (user.state.boots, len(user.logs)) == (1, 1)
    assert not [command for command in user.processes().values() if "vllm" in command.lower()]

    user.cli.run("stop")
    assert user.containers == []
    assert "derived max_model_len" in user.cli.run("logs", "--first-failure").stdout
    assert "MAX_MODEL_LEN=8192" in user.cli.run("logs", "--explain").stdout


def test_a_truncated_shard_in_the_cache_is_named_before_a_container_starts(user):
    os.truncate(user.weights / "model.safetensors", 100_000_000)
    refusal = user.start(status=1).stderr
    assert "model.safetensors is truncated" in refusal
    assert "sparkserve download" in refusal
    assert user.containers == []
