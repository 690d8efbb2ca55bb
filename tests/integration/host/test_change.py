"""A change is a transaction: the real launcher and supervisor, natively, with the scripted engine."""

import json
import os
import pty
import shutil
import signal
import socket
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import FIRST, write_checkpoint
from tests.support.scripted_native import NAME, ScriptedNative, script
from tests.support.scripted_nodes import write_program
from tests.support.serving import Cli, listens
from tests.support.supervised import eventually

KEY = "key-5d1c9e77"
GOOD = ("-eSERVED_MODEL_NAME=good", f"-eAPI_KEY={KEY}")
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.fixture
def native(tmp_path):
    native = ScriptedNative(tmp_path)
    yield native
    native.cli.run("stop")


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    native = ScriptedNative(tmp_path_factory.mktemp("serving"))
    try:
        native.printed = native.run(*GOOD).stdout
        yield native
    finally:
        native.cli.run("stop")


def refused(serving, code, *words):
    before = serving.state.launch_id
    said = serving.run(*words, status=1).stderr
    assert f"[{code}]" in said and "Stopping" not in said, said
    assert serving.state.launch_id == before and serving.served_name(KEY) == "good"
    return said


def test_a_start_that_cannot_work_leaves_the_server_alone(serving, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused(serving, "port-in-use", f"--port={taken.getsockname()[1]}")
    with socket.create_server(("127.0.0.2", serving.port)):
        refused(serving, "port-in-use", "-eBIND_ADDRESS=127.0.0.2")
    model = write_checkpoint(tmp_path / "model")
    assert f"MODEL_PATH={model}" in refused(serving, "checkpoint-missing", f"-eMODEL_PATH={tmp_path}")
    os.truncate(model / FIRST, 1000)
    refused(serving, "checkpoint-damaged", f"-eMODEL_PATH={model}")
    (tmp_path / "long.env").write_text(f"NOTE={'x' * 200_000}\n")
    refused(serving, "line-too-long", f"--config={tmp_path / 'long.env'}")


def test_the_same_start_again_changes_nothing(serving):
    before = serving.state.launch_id
    assert "already running" in serving.run(*GOOD).stderr and serving.state.launch_id == before


def test_what_only_the_entrypoint_knows_is_asked_before_the_stop(serving):
    python = serving.venv / "bin/python"
    working = python.read_text()
    write_program(python, working.replace("exec ", "VLLM_LOGGING_LEVEL= exec "))
    try:
        refused(serving, "empty-env")
    finally:
        write_program(python, working)


def test_a_state_folder_that_takes_no_file_is_named_before_the_stop(serving, monkeypatch):
    monkeypatch.setattr(serving.cli, "command", ("prlimit", "--fsize=1000", *serving.cli.command))
    assert str(serving.cli.state) in refused(serving, "state-unwritable")


def test_a_port_that_another_recipe_holds_is_put_down_to_that_recipe(serving):
    other = serving.write_recipe("other", serving.model)
    said = serving.cli.run("run", other, "--native", "-d", f"--port={serving.port}", status=1).stderr
    assert f"by the recipe {NAME} [port-in-use]" in said and f"sparkserve stop {NAME}" in said


def test_the_printed_lines_and_smoke_know_a_key_that_was_given_once(serving):
    lines = serving.printed.split("\n", 1)[1]
    reply = subprocess.run(["sh", "-c", lines], env=serving.cli.env, capture_output=True, check=True)
    assert json.loads(reply.stdout)["choices"] and KEY not in serving.printed
    smoke = serving.cli.run("smoke", status=None)
    assert "good" in smoke.stdout + smoke.stderr and "401" not in smoke.stderr


def test_the_stored_key_is_private_and_outside_what_containers_mount(serving):
    (stored,) = [
        path for path in serving.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]
    assert stat.S_IMODE(stored.stat().st_mode) == 0o600 and not stored.is_relative_to(serving.cli.state)
    assert json.loads(stored.read_text())["format"] == 1


def test_a_failed_boot_brings_the_earlier_launch_back(serving):
    said = serving.run("-eAPI_KEY=other-key-1", script(say=OUT_OF_MEMORY, exit=1), status=1).stderr
    assert "--served-model-name: good -> " in said and "API_KEY: changed" in said
    assert KEY not in said and "other-key-1" not in said
    assert "[rolled-back]" in said and "memory" in said.rpartition("\nerror: ")[2]
    assert serving.served_name(KEY) == "good"
    log = said.partition("The boot's log is kept: ")[2].splitlines()[0]
    assert OUT_OF_MEMORY in Path(log).read_text()
    assert "--first-failure" in serving.cli.run("logs", "--explain").stderr


def test_ctrl_c_in_the_new_boot_brings_the_earlier_launch_back(serving):
    before = serving.state.launch_id
    with serving.spawn(script(stall="Loading model")) as launcher:
        eventually(lambda: serving.state.launch_id != before and serving.state.phase == "weights", 60)
        launcher.send_signal(signal.SIGINT)
        said = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 130 and "[rolled-back]" in said, said
    assert serving.served_name(KEY) == "good"


def test_ctrl_c_that_also_ends_the_reader_of_its_messages_brings_it_back(serving):
    """As in `run ... 2>&1 | tee log`."""
    before = serving.state.launch_id
    with serving.spawn(script(stall="Loading model")) as launcher:
        eventually(lambda: serving.state.launch_id != before and serving.state.phase == "weights", 60)
        launcher.stderr.close()
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(120) == 130
    assert serving.served_name(KEY) == "good"


def test_a_terminal_that_closes_does_not_end_a_rollback(serving):
    outer, terminal = pty.openpty()
    with serving.spawn(script(exit=1), detach=False, stderr=terminal) as launcher:
        os.close(terminal)
        said = b""
        while b"Bringing the earlier launch" not in said:
            said += os.read(outer, 4096)
        launcher.send_signal(signal.SIGHUP)
        os.close(outer)
        assert launcher.wait(120) == 1
    assert serving.served_name(KEY) == "good"


def test_restart_boots_what_answered_whatever_became_of_the_files(native):
    assert "[no-earlier-launch]" in native.cli.run("restart", NAME, status=1).stderr
    native.run("-eSERVED_MODEL_NAME=first")
    assert "one set of settings" in native.cli.run("restart", "--previous", status=1).stderr
    native.run("-eSERVED_MODEL_NAME=second")
    native.recipe.unlink()
    native.cli.run("stop")
    assert native.cli.json("restart", NAME)["models"] == ["second"]
    assert "second -> first" in native.cli.run("restart", NAME, "--previous").stderr
    assert native.served_name() == "first"

    (stored,) = native.home.glob("launches/*/*.json")
    stored.write_text(stored.read_text()[:500])
    assert "[state-corrupt]" in native.cli.run("restart", NAME, status=1).stderr
    assert native.served_name() == "first"


def test_failures_name_their_recipes_until_stop_clears_them(native):
    for recipe in (native.recipe, native.write_recipe("other", native.model)):
        native.recipe = recipe
        assert "[rolled-back]" not in native.run(script(exit=3), status=1).stderr
    said = native.cli.run("status").stderr
    assert f"error: {NAME}: " in said and "error: other: " in said
    native.cli.run("stop", NAME)
    assert [entry["recipe"] for entry in native.cli.json("status")] == ["other"]


@pytest.mark.parametrize(("by_name", "options"), [(False, ()), (False, ("--force-download",)), (True, ())])
def test_stop_cancels_a_start_that_waits_for_the_hub(native, by_name, options):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        native.recipe = f"some/{NAME}" if by_name else native.write_recipe(NAME, "some/model")
        silent_hub.settimeout(60)
        hub = f"-eHF_ENDPOINT=http://127.0.0.1:{silent_hub.getsockname()[1]}"
        with native.spawn(hub, *options) as launcher, silent_hub.accept()[0]:
            assert "preparing" in native.cli.run("status").stdout
            assert native.cli.run("stop", native.recipe).stdout.endswith(f"{NAME}.\n")
            said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1 and "[cancelled]" in said, said
    assert native.cli.json("status") == []


def test_stop_in_a_changes_boot_brings_nothing_back(native):
    native.run()
    with native.spawn(script(stall="Loading model")) as launcher:
        eventually(lambda: native.state.phase == "weights", 60)
        native.cli.run("stop")
        said = launcher.communicate(timeout=60)[1]
    assert "[cancelled]" in said and native.state.status == "stopped" and not listens(native.port)


@pytest.mark.parametrize(("ending", "detach"), [(signal.SIGINT, True), (signal.SIGHUP, False)])
def test_an_ending_before_the_first_state_file_ends_the_entrypoint(native, ending, detach):
    pid_file = native.folder / "pid"
    slow = f"#!/bin/sh\necho $$ > {pid_file}\nexec sh -c 'sleep 90; true' entrypoint\n"
    write_program(native.venv / "bin/python", slow)
    with native.spawn(detach=detach) as launcher:
        eventually(lambda: pid_file.exists() and pid_file.read_text(), 60)
        launcher.send_signal(ending)
        launcher.communicate(timeout=60)
    assert launcher.returncode == 130 and not lives(int(pid_file.read_text()))


@pytest.mark.parametrize("mishap", ["the supervisor is killed", "the state folder is deleted"])
def test_stop_finds_processes_that_no_state_knows(native, mishap):
    native.run(f"-eSCRIPTED_ENGINE_DIR={native.folder}")
    boot = json.loads((native.folder / "boot-1.json").read_text())
    if "killed" in mishap:
        os.kill(native.state.pid, signal.SIGKILL)
    else:
        shutil.rmtree(native.cli.state)
    said = native.cli.run("status").stderr
    assert "[stray-process]" in said and str(boot["pids"][1]) in said
    assert native.cli.run("stop").stdout == f"Stopped {NAME}.\n"
    assert not any(map(lives, boot["pids"])) and not os.path.exists(boot["shm"])


def test_text_that_the_locale_lacks_is_escaped(tmp_path):
    cli = Cli(tmp_path, LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    cli.env_file.write_text("MY_NOTE=Zoë\n", encoding="utf-8")
    assert r"Zo\xeb" in cli.run("run", "demo", "--dry-run").stdout


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
