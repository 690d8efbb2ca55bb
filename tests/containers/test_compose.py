"""Plain `docker compose up` in a fresh copy of the project."""

import json
import subprocess
import sys

import pytest

from tests.support.checkout import Compose
from tests.support.serving import DEMO_MODEL, assert_chats, free_port

SHELL_TEXT = 'a; $(touch /state/ran) `id` "b" ${HOME}'
KEY = "key-7f3a; $(x)"


@pytest.fixture(scope="module")
def project(demo_image, tmp_path_factory):
    compose = Compose(tmp_path_factory.mktemp("compose"))
    yield compose
    compose.down("--rmi=all")


@pytest.fixture
def compose(project):
    yield project
    project.down()


def test_up_demo_serves_a_streamed_chat_and_keeps_text_as_text(compose):
    port = free_port()
    compose.settings(f"PORT={port}\nAPI_KEY='{KEY}'\nSERVED_MODEL_NAME='{DEMO_MODEL},x;$(id)'\n")
    compose("up", "--wait", "demo")

    assert_chats(f"http://127.0.0.1:{port}", KEY, model="x;$(id)")
    container = compose.container("demo")
    commands = subprocess.check_output(["docker", "top", container["Id"], "-eo", "pid,args"], text=True)
    log = compose("logs", "demo").stdout
    assert "vllm serve" in commands and "vllm serve" in log
    assert "key-7f3a" not in commands + log
    assert not container["HostConfig"]["Privileged"]

    compose("up", "--wait", "demo")
    assert compose.container("demo")["State"]["StartedAt"] == container["State"]["StartedAt"]


@pytest.mark.parametrize(
    ("line", "named", "fix"),
    [
        ("MAX_NUM_SEQS=", "MAX_NUM_SEQS is empty (.env, line 2)", "Give MAX_NUM_SEQS a value"),
        ("CUTE_DSL_ARCH=sm_120", "CUTE_DSL_ARCH=sm_120 (.env, line 2)", "Set CUTE_DSL_ARCH=sm_121a"),
        ("EXTRA_VLLM_ARGS=--tool-call-parser deepseek_v3", "EXTRA_VLLM_ARGS", "--tool-call-parser"),
    ],
)
def test_each_rule_ends_up_demo_with_an_error(compose, line, named, fix):
    compose.settings(f"# mine\n{line}\n")
    result = compose("up", "demo", check=False)

    output = result.stdout + result.stderr
    assert result.returncode and named in output and fix in output, output
    assert "Traceback" not in output
    container = compose.container("demo")
    assert (container["State"]["Status"], container["RestartCount"]) == ("exited", 0)


def test_a_bad_setting_ends_plain_up_before_the_gpu_service_starts(compose):
    compose.settings("GPU_MEMORY_UTILIZATION=85\nVLLM_LOGGING_LEVEL=\n")
    result = compose("up", check=False)

    output = result.stdout + result.stderr
    assert result.returncode, output
    assert "0.85" in output and "VLLM_LOGGING_LEVEL is empty (.env, line 2)" in output, output
    assert "qwen3-4b: not started" in output
    assert compose.container("vllm")["State"]["Status"] == "created"


def test_one_env_file_gives_one_plan_in_the_container_and_on_the_host(compose):
    compose.settings(
        "\ufeffRECIPE=deepseek-v4-flash-exl3-k2\r\n"
        "export MAX_MODEL_LEN = 65536  # shorter\r\n"
        'MAX_NUM_SEQS="2"\r\n'
        f"NOTE='{SHELL_TEXT}'\r\n"
        f"API_KEY='{KEY}'\r\n"
        "EXTRA_VLLM_ARGS=--seed 7 --override-generation-config '{\"temperature\": 0.5}'\r\n"
    )
    inside = compose("run", "--rm", "--quiet-build", "--no-TTY", "check", "--json").stdout
    outside = subprocess.check_output(
        [sys.executable, "-P", "-m", "sparkserve", "run", "--dry-run", "--json", "--config=.env"],
        cwd=compose.checkout,
        env={name: value for name, value in compose.env.items() if not name.startswith("HF_")},
        text=True,
    )

    assert "key-7f3a" not in inside + outside
    (node,), (planned,) = json.loads(inside[inside.index("{\n") :])["nodes"], json.loads(outside)["nodes"]
    assert node["argv"] == planned["argv"]
    # Where the weights are differs by design.
    assert {name: value for name, value in node["env"].items() if name[:3] != "HF_"} == planned["env"]
    assert node["env"]["NOTE"] == SHELL_TEXT
    assert "--max-model-len 65536" in " ".join(node["argv"])
