"""The real script on this machine, with stand-ins for the NVIDIA and Docker tools."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import chdir

import psutil
import pytest

from sparkserve.base.findings import Refusal
from sparkserve.host.doctor.gather import gather, shell_runner
from tests.support.serving import ROOT, Cli

NVIDIA_SMI = """case "$*" in
*clocks.sm*) echo '702, 14.20, 96' ;;
*compute-apps*) echo '4242, 80000, /opt/venv/bin/python3' ;;
*) echo 'NVIDIA GB10, 580.126.09, 12.1, [N/A], [N/A]' ;;
esac"""
# It reads standard input, where the script itself arrives.
DOCKER = """cat >/dev/null
case $1 in info) echo '{"ServerVersion":"29.1.3","Runtimes":{"nvidia":{}}}' ;; compose) echo 5.0.1 ;; esac"""


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))

    def install(name, body):
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)

    install("nvidia-smi", NVIDIA_SMI)
    install("docker", DOCKER)
    return install


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_script_reads_this_machine(shell, tmp_path):
    odd = "~/it's $(a) `folder`/not yet made"
    with socket.create_server(("127.0.0.1", 0)) as server:
        facts = gather(shell_runner([shell, "-s"]), paths=[odd, tmp_path])
        assert server.getsockname() in [(each.address, each.port) for each in facts.listeners]
    assert facts.system.machine == os.uname().machine
    assert facts.memory.total == psutil.virtual_memory().total
    assert facts.has_gb10 and facts.gpu_processes[0].name == "python3"
    assert (facts.docker.version, facts.docker.compose, facts.docker.has_gpu_runtime) == (
        "29.1.3",
        "5.0.1",
        True,
    )
    assert [(each.path, each.writable) for each in facts.folders] == [(odd, True), ("~", True)]
    assert 0 < facts.folders[0].free <= shutil.disk_usage(tmp_path).total
    assert facts.load is None


def test_files_of_another_user_are_found(tools, tmp_path):
    tools("id", f"echo {os.getuid() + 1}")
    assert gather(paths=[tmp_path / "bin"], docker=False).folders[0].foreign_file == "~/bin"


def test_a_failing_tool_is_a_fact(tools):
    tools("nvidia-smi", "echo 'No devices were found'; exit 6")
    assert gather(docker=False).gpu_problem == "No devices were found"


def test_a_runner_that_fails_is_explained():
    with pytest.raises(Refusal, match="Host key verification failed"):
        gather(shell_runner(["sh", "-c", "echo Host key verification failed >&2; exit 255"]))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
@pytest.mark.skipif(
    psutil.virtual_memory().available < 5 * 2**30, reason="the load is skipped when memory is low"
)
@pytest.mark.parametrize(("status", "clocks", "problem"), [(0, [702] * 4, None), (222, [], "CUDA error 222")])
def test_the_load_samples_the_clock(tools, tmp_path, monkeypatch, status, clocks, problem):
    calls = "cuInit cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSetCurrent cuModuleGetFunction cuMemAlloc_v2"
    source = "".join(
        f"int {name}() {{ return 0; }}" for name in f"{calls} cuLaunchKernel cuCtxSynchronize".split()
    )
    source += f"int cuModuleLoadData() {{ return {status}; }}"
    compile_it = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(compile_it, input=source, text=True, check=True)
    tools("python3", f'LD_LIBRARY_PATH="{tmp_path}" exec "{sys.executable}" "$@"')
    monkeypatch.setattr("sparkserve.host.doctor.gather.LOAD_SECONDS", 1)
    load = gather(docker=False, load=True).load
    assert [sample.megahertz for sample in load.samples] == clocks
    assert load.problem is None if problem is None else problem in load.problem


def test_the_command(tools, tmp_path):
    def doctor(*arguments):
        command = [sys.executable, "-m", "sparkserve", "doctor", "--no-load", "--config", tmp_path / "env"]
        return subprocess.run([*command, *arguments], capture_output=True, text=True)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / "env").write_text(f"PORT={server.getsockname()[1]}\nHF_HUB_CACHE={tmp_path}/models\n")
        done = doctor("--release-weights")
    assert done.returncode == 0, done.stderr
    assert "NVIDIA GB10, compute capability 12.1" in done.stdout and "free for ~/models" in done.stdout
    assert "[port-in-use]" in done.stderr

    tools("docker", "echo permission denied; exit 1")
    done = doctor("--json")
    assert done.returncode == 1
    assert "docker-down" in [finding["code"] for finding in json.loads(done.stdout)["findings"]]


def test_a_closed_socket_is_told_by_its_permissions_in_any_language(tools, tmp_path):
    ask = "from sparkserve.image.docker import why_unavailable; print(why_unavailable().fix)"
    unprivileged = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"]
    path = tmp_path / "bin/s"
    tools("docker", f'[ "$1" = context ] && echo unix://{path} && exit; echo Zugriff verweigert >&2; exit 1')
    with socket.socket(socket.AF_UNIX) as engine, chdir(path.parent):
        engine.bind(path.name)
        assert not gather(shell_runner([*unprivileged, "sh", "-s"])).docker.denied
        path.chmod(0)
        assert gather(shell_runner([*unprivileged, "sh", "-s"])).docker.denied
        assert b"usermod" in subprocess.check_output([*unprivileged, sys.executable, "-c", ask])


def test_a_gb10_under_another_name_gets_a_sparks_checks(tmp_path):
    tools = ROOT / "tests/data/failing-inputs/generic-gpu-name/bin"
    cli = Cli(tmp_path, PATH=f"{tools}:{os.environ['PATH']}")
    codes = [finding["code"] for finding in cli.json("doctor", "--no-load")["findings"]]
    assert "page-cache" in codes and "not-a-spark" not in codes
