"""One real server in its container, from `run` to `docker stop`. The tests that end it come last."""

import json
import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.support.contained import docker, ordinary_user

SECRETS = {"API_KEY": "sk-key-of-the-container-test", "HF_TOKEN": "hf_token_of_the_container_test"}
OPEN = {"/health", "/ping"}


@pytest.fixture(scope="module")
def hub():
    """Stands where the Hub would. It accepts nothing, so any connection to it stays in its queue."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def user(demo_image, hub):
    with ordinary_user() as user:
        endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
        user.first_start = user.start(**SECRETS, HF_ENDPOINT=endpoint, PROBE_INTERVAL=1)
        yield user


def test_run_shows_the_phases_and_returns_with_a_server_that_answers(user):
    assert user.knows_paris()
    assert {"prepare", "start", "weights", "compile", "kv-cache", "server"} <= user.state.last_times.keys()
    assert "starting: starting vLLM" in user.first_start.stderr
    assert f"{user.url}/v1" in user.first_start.stdout
    assert "ready for" in user.cli.run("status").stdout
    user.becomes("healthy")


def test_a_start_from_the_cache_leaves_the_hub_alone(user, hub):
    with pytest.raises(BlockingIOError):
        hub.accept()


def test_it_listens_on_loopback_only(user):
    pids = user.processes().keys()
    sockets = [each for each in psutil.net_connections("tcp") if each.pid in pids and each.status == "LISTEN"]
    assert user.port in {each.laddr.port for each in sockets}
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}, sockets


def test_every_route_but_two_needs_the_key(user):
    key = {"Authorization": f"Bearer {user.key}"}
    listed = requests.get(f"{user.url}/openapi.json", headers=key, timeout=60).json()["paths"]
    assert {"/invocations", "/generative_scoring", "/health_generate", *OPEN} <= listed.keys()
    routes = [(method, path) for path, methods in listed.items() for method in methods]
    routes += [("get", path) for path in ("/openapi.json", "/docs", "/redoc", "/metrics", "/metrics/")]
    for headers in ({}, {"Authorization": "Bearer another-key"}):
        answers = {
            (method, path): requests.request(
                method, user.url + re.sub(r"{[^}]*}", "x", path), headers=headers, json={}, timeout=60
            ).status_code
            for method, path in routes
        }
        assert answers == {(method, path): 200 if path in OPEN else 401 for method, path in routes}
    assert user.post("/invocations", prompt="Hello", max_tokens=1)["choices"]


def test_starts_that_cannot_work_leave_it_serving(user, monkeypatch):
    refused = user.is_refused_and_still_served
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "[port-in-use]" in refused("--port", taken.getsockname()[1])
    folder = shutil.copytree(user.weights, user.home / "models/tiny")
    os.truncate(folder / "model.safetensors", 100_000_000)
    assert f"{folder}/model.safetensors is truncated" in refused(MODEL_PATH=folder)
    assert f"MODEL_PATH={folder}" in refused(MODEL_PATH=folder.parent)
    assert "[line-too-long]" in refused(NOTE="x" * 200_000)
    assert "[length-beyond-model]" in refused(MAX_MODEL_LEN=32768)
    monkeypatch.setattr(user.cli, "command", ("prlimit", "--fsize=1000", *user.cli.command))
    assert "[state-unwritable]" in refused()


def test_200_requests_at_16_concurrent_cause_no_restart(user):
    def tokens(number):
        reply = user.post("/v1/completions", prompt=f"{number} is", max_tokens=4, ignore_eos=True)
        return reply["usage"]["completion_tokens"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(tokens, range(200))) == [4] * 200
    state = user.state
    assert (state.healthy, state.boots, state.restarts, state.last_failure) == (True, 1, 0, [])


def test_no_command_line_log_or_state_holds_a_secret(user):
    commands = "\n".join(user.processes().values())
    assert "RequireApiKey" in commands
    texts = {
        "processes": commands,
        "run": user.first_start.stdout + user.first_start.stderr,
        "docker logs": user.docker_logs(),
        "docker's command": json.dumps([user.inspect()["Args"], user.inspect()["Config"]["Labels"]]),
        **{str(path): path.read_text() for path in user.folder.rglob("*") if path.is_file()},
    }
    assert [name for name, text in texts.items() if any(each in text for each in SECRETS.values())] == []


def test_a_killed_engine_ends_in_an_answer_again(user):
    before, shared = user.state, set(user.shm.iterdir())
    engine = {pid for pid, command in user.processes().items() if "vllm" in command.lower()}
    user.signal_engine(signal.SIGKILL)
    user.is_ready_again(before)
    assert user.knows_paris()
    assert (user.state.restarts, user.inspect()["RestartCount"]) == (1, 0)
    assert {finding.code for finding in user.state.last_failure} <= {"killed", "engine-died", "oom-kill"}
    assert len(engine) >= 2
    assert not engine & user.processes().keys()
    assert not shared & set(user.shm.iterdir())
    assert "Restart 1 of 5" in user.cli.run("logs", "--first-failure").stdout


def test_docker_stop_leaves_nothing_behind_and_every_file_is_the_users(user):
    processes = [psutil.Process(pid) for pid in user.processes()]
    docker("stop", user.container)
    assert user.inspect()["State"]["ExitCode"] == 0
    assert (user.state.status, user.state.alive) == ("stopped", False)
    assert [each for each in processes if each.is_running()] == []
    assert list(user.shm.iterdir()) == []
    assert user.uid != 0
    assert any(path.is_file() for path in user.compiled.rglob("*"))
    assert user.strangers_files() == []
