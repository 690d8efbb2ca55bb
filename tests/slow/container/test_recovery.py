"""The real container, with no network but its own loopback. Each test costs a boot."""

import signal

import pytest

from tests.support.contained import docker, ordinary_user
from tests.support.serving import DEMO_MODEL

ASK = """
import requests
messages = [{{"role": "user", "content": "What is the capital of France?"}}]
body = {{"model": {model!r}, "messages": messages, "temperature": 0, "max_tokens": 12}}
print(requests.post({url!r}, json=body, timeout=600).json()["choices"][0]["message"]["content"])
"""


@pytest.fixture(scope="module")
def user(demo_image):
    with ordinary_user() as user:
        user.override(network_mode="none")
        user.start(PROBE_INTERVAL=2)
        yield user


def answer(user):
    return user.python(ASK.format(model=DEMO_MODEL, url=f"{user.url}/v1/chat/completions"))


def test_cached_weights_need_no_network(user):
    assert user.inspect()["HostConfig"]["NetworkMode"] == "none"
    assert "Paris" in answer(user)


def test_a_stopped_engine_is_detected_and_replaced(user):
    before = user.state
    user.signal_engine(signal.SIGSTOP)
    user.is_ready_again(before)
    assert [finding.code for finding in user.state.last_failure] == ["engine-suspended"]
    assert "Paris" in answer(user)


def test_it_returns_after_a_restart_of_the_container(user):
    """An orderly reboot does this to it: SIGTERM, and later a start of the same container."""
    before = user.state
    docker("restart", user.container)
    user.is_ready_again(before)
    assert (user.state.boots, user.state.restarts) == (1, 0)
    assert "last boot:" in user.logs[-1]
    assert "Paris" in answer(user)
    user.becomes("healthy")


def test_docker_brings_it_back_when_the_container_dies_without_warning(user):
    """As in a power cut, the supervisor has no chance to record that it ended."""
    before = user.state
    user.kill_supervisor()
    user.is_ready_again(before)
    assert (user.inspect()["RestartCount"], user.state.restarts) == (1, before.restarts + 1)
    assert "Paris" in answer(user)
    assert user.strangers_files() == []
