"""From the start to the first answer, or to the reason why there is none."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from sparkserve.container.diagnosis.explain import explain
from sparkserve.protocol.state import first_failure_log
from tests.support.page_cache import need_a_disk, resident_share

NO_ROOM = "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`."
NCCL_RACE = "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"


def health_check(node):
    command = [sys.executable, "-m", "sparkserve.protocol.state", node.state_dir]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_boot_passes_its_phases_answers_and_guides_the_next(supervised):
    node = supervised(bind_address="127.0.0.2", launch_id="first")
    state = node.reaches(status="ready")
    assert (state.models, state.launch_id, state.findings) == (["one", "two"], "first", [])
    assert list(state.times) == ["start", "weights", "compile", "kv-cache", "graphs", "server", "answer"]
    assert health_check(node).returncode == 0
    assert "/v1/completions" not in node.output

    node.process.terminate()
    assert node.exit_status() == 0
    assert (node.state.status, node.state.alive, node.leftovers()) == ("stopped", False, [])
    assert health_check(node).returncode == 1

    node = supervised([{"stall": "Capturing"}])
    assert node.reaches(phase="graphs", detail="50%").last_times == state.times
    assert "capturing graphs" in health_check(node).stdout
    assert "last boot" in node.logs[-1]


def test_a_boot_that_cannot_succeed_is_tried_once_explained_and_held(supervised):
    node = supervised([{"say": NO_ROOM, "exit": 1}], hold=True)
    assert node.reaches(status="failed").alive
    assert (node.errors, len(node.boots), node.leftovers()) == (["kv-cache-no-room"], 1, [])
    check = health_check(node)
    assert check.returncode == 1
    assert "GPU_MEMORY_UTILIZATION" in check.stdout
    assert explain(first_failure_log(node.state_dir).read_text().splitlines()) == node.state.findings
    node.process.terminate()
    assert node.exit_status() == 0


@pytest.mark.parametrize(
    ("script", "options", "code"),
    [
        ({"exit": 0}, {}, "engine-exited"),
        ({"mode": "broken"}, {}, "no-first-answer"),
        ({"mode": "hang"}, {"tunables": {"boot_timeout": 1}}, "boot-timeout"),
        ({}, {"argv": ["/no/such/vllm"]}, "engine-missing"),
    ],
)
def test_without_hold_a_failed_boot_exits_1(supervised, script, options, code):
    node = supervised([script], **options)
    assert node.exit_status() == 1
    assert (node.state.status, node.errors, node.state.boots, node.leftovers()) == ("failed", [code], 1, [])


def test_the_nccl_race_gets_two_more_tries(supervised):
    race = {"say": NCCL_RACE, "exit": 1}
    lucky, unlucky = supervised([race, race, {}], name="lucky"), supervised([race], name="unlucky")
    assert lucky.reaches(status="ready").boots == 3
    assert lucky.errors == []
    assert unlucky.exit_status() == 1
    assert (len(unlucky.boots), unlucky.errors) == (3, ["nccl-init", "gave-up"])


def test_a_port_in_use_is_refused_before_the_engine_starts(supervised):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        node = supervised(port=squatter.getsockname()[1])
        assert node.exit_status() == 1
    assert (node.errors, node.boots) == (["port-in-use"], [])


def test_another_server_on_the_port_does_not_pass_for_ours(supervised):
    slow = supervised([{"stall": "Loading model"}], name="slow")
    slow.reaches(phase="weights")
    quick = supervised(port=slow.port, name="quick")
    quick.reaches(status="ready")
    with pytest.raises(AssertionError, match="timed out"):
        slow.reaches(status="ready", timeout=1)


def test_prepare_runs_once_apart_and_adds_to_the_environment(supervised):
    code = """
def prepare(progress):
    import os
    progress("fetched 1 of 2")
    progress(warning("readme", "the README changed", "Nothing to do."))
    return {"PREPARED_BY": str(os.getpid())}
"""
    node = supervised(code=code)
    assert [finding.code for finding in node.reaches(status="ready").findings] == ["readme"]
    node.script(exit=1)
    node.reaches(status="ready", boots=2)
    (preparer,) = {boot["env"]["PREPARED_BY"] for boot in node.boots}
    assert int(preparer) != node.process.pid
    assert node.output.count("fetched 1 of 2") == node.logs[0].count("fetched 1 of 2") == 1


@pytest.mark.parametrize(
    ("script", "moment"),
    [({"stall": "loading took"}, {"phase": "compile"}), ({"mode": "hang"}, {"phase": "answer"})],
    ids=["once-loaded", "once-ready"],
)
def test_the_weights_leave_the_page_cache(supervised, tmp_path, script, moment):
    need_a_disk(tmp_path)
    folders = {name: tmp_path / name for name in ("SPARKSERVE_WEIGHTS", "SPARKSERVE_DRAFTER_WEIGHTS")}
    shards = [folder / "model.safetensors" for folder in folders.values()]

    def fill():
        for shard in shards:
            shard.parent.mkdir(exist_ok=True)
            shard.write_bytes(os.urandom(1 << 20))
            assert resident_share(shard) > 0.5

    fill()
    prepared = {name: str(folder) for name, folder in folders.items()}
    node = supervised([script], code=f"def prepare(progress): return {prepared!r}")
    node.reaches(**moment)
    node.until(lambda: not any(map(resident_share, shards)))
    if moment["phase"] == "answer":
        fill()
        node.script(mode="ok")
        node.reaches(status="ready")
        node.until(lambda: not any(map(resident_share, shards)))


def test_a_kernel_that_the_engine_downloads_is_logged_and_one_from_the_warm_up_is_counted(
    supervised, tmp_path
):
    (tmp_path / "cubins").mkdir()
    code = f"def prepare(progress): Path({str(tmp_path)!r}, 'cubins/early.cubin').touch(); return {{}}"
    node = supervised(code=code, env={"FLASHINFER_CUBIN_DIR": str(tmp_path / "cubins")})
    node.reaches(status="ready")
    (tmp_path / "cubins/late.cubin").touch()
    node.process.terminate()
    assert node.exit_status() == 0
    assert "1 kernel files from outside the lock" in node.logs[0]
    assert f"outside the lock: {tmp_path}/cubins/late.cubin" in node.logs[0]


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (
            "raise refuse('short-shard', 'b.safetensors is short', 'Fetch it.')",
            "short-shard",
            "b.safetensors",
        ),
        ("1 / 0", "exception", "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", "prepare-failed", "signal 9"),
    ],
)
def test_a_failed_prepare_is_a_failed_boot(supervised, body, code, words):
    node = supervised(code=f"def prepare(progress): {body}")
    assert node.exit_status() == 1
    assert (node.errors, node.boots) == ([code], [])
    assert words in node.state.findings[0].message
    assert words in first_failure_log(node.state_dir).read_text()


def test_hold_shows_findings_when_there_is_no_plan(supervised):
    code = """
from sparkserve.container.supervisor.main import hold
sys.exit(hold("demo", Path(job["state_dir"]), [error("empty-env", "PORT is empty", "Write PORT=8000.")]))
"""
    node = supervised(code=code)
    assert node.reaches(status="failed").alive
    assert "PORT is empty" in health_check(node).stdout
    node.process.terminate()
    assert node.exit_status() == 0


SLOW_PREPARE = "def prepare(progress): progress('busy'); import time; time.sleep(600)"


@pytest.mark.parametrize(
    ("number", "script", "options", "moment"),
    [
        (signal.SIGINT, {}, {"code": SLOW_PREPARE}, {"phase": "prepare", "detail": "busy"}),
        (signal.SIGTERM, {"stall": "Initializing"}, {}, {"phase": "start"}),
        (signal.SIGHUP, {"stall": "Loading model"}, {}, {"phase": "weights"}),
        (signal.SIGTERM, {"stall": "loading took"}, {}, {"phase": "compile"}),
        (signal.SIGINT, {"stall": "Available KV"}, {}, {"phase": "kv-cache"}),
        (signal.SIGTERM, {"stall": "Capturing"}, {}, {"phase": "graphs"}),
        (signal.SIGTERM, {"mode": "hang"}, {}, {"phase": "answer"}),
        (signal.SIGTERM, {"ignore_term": True}, {"tunables": {"stop_timeout": 0.2}}, {"status": "ready"}),
        (
            signal.SIGTERM,
            {"say": NCCL_RACE, "exit": 1},
            {"tunables": {"restart_delay": 300}},
            {"status": "restarting"},
        ),
    ],
    ids=["prepare", "start", "weights", "compile", "kv-cache", "graphs", "answer", "deaf-engine", "delay"],
)
def test_a_signal_in_any_phase_leaves_nothing_behind(supervised, number, script, options, moment):
    heeds_hangups = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    node = supervised([script], **{"code": heeds_hangups, **options})
    node.reaches(**moment)
    node.until(lambda: node.boots or "code" in options)
    os.kill(node.process.pid, number)
    assert node.exit_status() == 0
    assert (node.state.status, node.state.alive, node.leftovers()) == ("stopped", False, [])
