"""Plain `docker compose up` in a fresh copy of the project."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkout import Compose
from tests.support.checkpoints import write_checkpoint
from tests.support.contained import scripted_mounts
from tests.support.scripted_driver import libcuda
from tests.support.serving import DEMO_MODEL, assert_chats, free_port
from tests.support.supervised import eventually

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


@pytest.fixture
def stand_in_spark(compose, tmp_path):
    """A GB10 on the PCI bus, a stand-in driver that shares the host's memory, and the scripted engine."""
    (tmp_path / "pci" / "gpu").mkdir(parents=True)
    (tmp_path / "pci" / "gpu" / "uevent").write_text("DRIVER=nvidia\nPCI_ID=10DE:2E12\n")
    meminfo = f"{tmp_path}/meminfo:/proc/meminfo:ro"
    mounts = [meminfo, *scripted_mounts(tmp_path)]
    override = compose.checkout / "compose.override.yaml"
    override.write_text(
        "services:\n"
        f"  memory:\n    volumes: {json.dumps([meminfo, f'{tmp_path}/pci:/sys/bus/pci/devices:ro'])}\n"
        "  vllm:\n    gpus: !reset null\n"
        "    ulimits: !reset null\n"  # a sandbox's engine may not be allowed that many open files
        f"    volumes: {json.dumps(mounts)}\n"
        f"    environment: {json.dumps(libcuda(tmp_path / 'driver'))}\n"
    )

    real = Path("/proc/meminfo").read_text()
    (tmp_path / "meminfo").touch()

    def set_free(gib):
        text = real
        for name, size in (("MemTotal", 120), ("MemAvailable", gib)):
            text = re.sub(rf"{name}: +\d+", f"{name}: {size << 20:12}", text)
        with (tmp_path / "meminfo").open("r+") as file:  # never empty: the memory guard is reading it
            file.write(text)

    yield set_free
    override.unlink()


def test_too_little_memory_ends_up_and_holds_a_restart(compose, stand_in_spark, tmp_path):
    stand_in_spark(67)
    compose.settings("RECIPE=deepseek-v4-flash-exl3-k2\nHF_HUB_OFFLINE=1\n")
    result = compose("up", check=False)
    output = result.stdout + result.stderr
    assert result.returncode and "Traceback" not in output, output
    assert "67.0 GiB of the host's 120.0 GiB is free, and this node needs 87.2 GiB" in output, output
    assert compose.container("vllm")["State"]["Status"] == "created"

    (compose.checkout / "mine.yaml").write_text("format: 1\nmodel: {repo: a/model, size_gb: 500}\n")
    model = write_checkpoint(tmp_path / "model")
    compose.settings(f"RECIPE=mine.yaml\nMODEL_PATH={model}\nPORT={free_port()}\nMAX_NUM_SEQS=2\n")
    compose("up", "--wait")
    log, serving = compose("logs", "vllm").stdout, compose.container("vllm")["State"]
    assert "lowered from 0.7 to 0.5" in log and "request shapes ran" in log, log

    stand_in_spark(4)  # as the server itself would leave it
    compose("up", "--wait")
    assert compose.container("vllm")["State"]["StartedAt"] == serving["StartedAt"]

    compose("restart", "vllm")
    eventually(lambda: compose.container("vllm")["State"]["Health"]["Status"] == "unhealthy", 300, pause=1)
    held, log = compose.container("vllm"), compose("logs", "vllm").stdout
    assert (held["State"]["Status"], held["RestartCount"]) == ("running", 0)
    assert "4.0 GiB of the host's 120.0 GiB is free" in log and log.count("Running: vllm serve") == 1, log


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
