"""After the first answer: crashes, hangs, memory, the disk and the state file."""

import os
import signal
import time

from sparkserve.container.supervisor.store import KEPT_LOGS
from sparkserve.protocol.state import STATE_FILE, boot_logs, first_failure_log


def last_failure(node):
    return [finding.code for finding in node.state.last_failure]


def test_a_crash_comes_back_whatever_its_status_until_the_cap(supervised):
    node = supervised(tunables={"max_restarts": 3})
    crashes = [
        lambda: node.script(exit=0, say="RuntimeError: the very first"),
        lambda: os.kill(node.boots[-1]["pids"][0], signal.SIGKILL),
        lambda: node.script(mode="dead"),
        lambda: node.script(mode="broken"),
    ]
    for restarts, crash in enumerate(crashes):
        node.reaches(status="ready", restarts=restarts)
        crash()
    assert node.exit_status() == 1
    assert (node.errors, len(node.boots), node.leftovers()) == (["completions-fail", "gave-up"], 4, [])
    assert "the very first" in first_failure_log(node.state_dir).read_text()


def test_restarts_stop_counting_once_the_server_is_stable(supervised):
    node = supervised(tunables={"max_restarts": 1, "stable_after": 0.2})
    for boots in (1, 2):
        node.reaches(status="ready", boots=boots, restarts=0)
        node.script(exit=1)
    node.reaches(status="ready", boots=3)


def test_a_restart_that_cannot_boot_is_not_repeated(supervised):
    node = supervised([{}, {"exit": 1}])
    node.reaches(status="ready")
    node.script(exit=1)
    assert node.exit_status() == 1
    assert len(node.boots) == 2


def test_a_stopped_process_is_noticed_without_waiting_for_the_hang_timeout(supervised):
    node = supervised()
    node.reaches(status="ready")
    os.kill(node.boots[0]["pids"][1], signal.SIGSTOP)
    node.reaches(status="ready", boots=2)
    assert last_failure(node) == ["engine-suspended"]
    assert not set(node.leftovers()) & {*node.boots[0]["pids"], node.boots[0]["shm"]}


def test_slow_work_is_not_a_hang_and_a_hang_is(supervised):
    limits = {"prefill": 2, "compile": 2, "old": 2, "hang": 2, "livelock": 0.5}
    nodes = {mode: supervised(name=mode, tunables={"hang_timeout": limit}) for mode, limit in limits.items()}
    for node in nodes.values():
        node.reaches(status="ready")
    for mode, node in nodes.items():
        node.script(mode=mode)
    time.sleep(2 * limits["prefill"])
    for mode in ("prefill", "compile", "old"):
        assert (mode, nodes[mode].state.status, nodes[mode].state.boots) == (mode, "ready", 1)
    for mode in ("hang", "livelock"):
        nodes[mode].reaches(status="ready", boots=2)
        assert last_failure(nodes[mode]) == ["engine-hung"]


def test_the_memory_guard_kills_the_engine_and_does_not_restart_it(supervised, tmp_path):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text("MemAvailable: 6000000 kB\n")
    code = f"from sparkserve.container.supervisor import memory; memory._MEMINFO = {str(meminfo)!r}"
    tunables = {"memory_guard_mib": 512, "memory_guard_seconds": 0.2, "stop_timeout": 600}
    node = supervised([{"ignore_term": True}], code=code, tunables=tunables, hold=True)
    node.reaches(status="ready")
    with meminfo.open("r+") as file:
        file.write("MemAvailable:  307200 kB\n")
    assert "300 MiB" in node.reaches(status="failed").findings[0].message
    assert (node.errors, len(node.boots), node.leftovers()) == (["memory-guard"], 1, [])


def test_a_silent_death_is_put_down_to_the_oom_killer_when_it_has_struck(supervised, tmp_path):
    vmstat = tmp_path / "vmstat"
    vmstat.write_text("pgfault 1\noom_kill 4\n")
    node = supervised(
        code=f"from sparkserve.container.supervisor import memory; memory._VMSTAT = {str(vmstat)!r}"
    )
    node.reaches(status="ready")
    vmstat.write_text("pgfault 1\noom_kill 5\n")
    os.kill(node.boots[0]["pids"][1], signal.SIGKILL)
    node.reaches(status="ready", boots=2)
    assert last_failure(node) == ["oom-kill"]


def test_another_program_s_shared_memory_is_left_alone(supervised):
    ours, theirs = supervised(name="ours"), supervised(name="theirs")
    ours.reaches(status="ready")
    theirs.reaches(status="ready")
    ours.process.terminate()
    assert ours.exit_status() == 0
    assert ours.leftovers() == []
    assert len(theirs.leftovers()) == 3


def test_secrets_reach_neither_output_nor_log_nor_state(supervised):
    key, token = "sk-the-api-key", "hf_the_token"
    node = supervised(api_key=key, secrets=[token], env={"VLLM_API_KEY": key}, tunables={"max_restarts": 0})
    node.reaches(status="ready")
    node.script(say=f"{'x' * 65530}{token}{'y' * 70000}\nValueError: {key} {token}", exit=1)
    assert node.exit_status() == 1
    for text in (node.output, *node.logs, (node.state_dir / STATE_FILE).read_text()):
        assert "ValueError: [redacted] [redacted]" in text
        assert key not in text
        assert token not in text


def test_logs_are_bounded_and_the_first_failure_outlives_them(supervised):
    node = supervised(tunables={"boot_log_mib": 1})
    node.reaches(status="ready")
    node.script(flood=5 << 20)
    node.until(lambda: "The flood is over" in node.logs[0])
    for number in range(2, KEPT_LOGS + 5):
        (node.state_dir / "logs" / f"boot-{number:06}.log").touch()
    node.script(exit=1, say="RuntimeError: the very first")
    node.reaches(status="ready", boots=2)
    assert len(boot_logs(node.state_dir)) == KEPT_LOGS
    assert boot_logs(node.state_dir)[0].name != "boot-000001.log"
    kept = first_failure_log(node.state_dir).read_text()
    assert len(kept) <= 1 << 20
    for words in ("Initializing a V1", "middle of this log was cut", "the very first"):
        assert words in kept


# Once the marker exists, the log cannot grow and the next draft of the state file finds no space.
FULL_DISK = """
import resource, threading, time
from sparkserve.container.supervisor import store
def fill():
    while not Path(job_folder, "full").exists():
        time.sleep(0.02)
    Path(job_folder, "state.json.new").symlink_to("/dev/full")
    resource.setrlimit(resource.RLIMIT_FSIZE, (store._STATE_BYTES, resource.RLIM_INFINITY))
    Path(job_folder, "full").unlink()
job_folder = job["state_dir"]
threading.Thread(target=fill, daemon=True).start()
"""


def test_a_full_disk_costs_log_lines_but_not_the_server(supervised):
    node = supervised(code=FULL_DISK, output=os.devnull)
    node.reaches(status="ready")
    (node.state_dir / "full").touch()
    node.until(lambda: not (node.state_dir / "full").exists())
    node.script(say="line\n" * 20000)
    node.until(lambda: node.state.findings)
    assert [finding.code for finding in node.state.findings] == ["log-unwritable"]
    node.script(exit=1)
    node.reaches(status="ready", boots=2)


def test_a_disk_that_is_full_from_the_start_is_named(supervised, tmp_path):
    (tmp_path / "node/state").mkdir(parents=True)
    (tmp_path / "node/state/state.json.new").symlink_to("/dev/full")
    node = supervised()
    assert node.exit_status() == 1
    assert "No space left on device [state-unwritable]" in node.output
    assert node.boots == []


def test_a_corrupt_state_file_is_replaced(supervised, tmp_path):
    (tmp_path / "node/state").mkdir(parents=True)
    (tmp_path / "node/state" / STATE_FILE).write_bytes(b'{"format": 1, "rec\0\0\xff')
    node = supervised()
    node.until(lambda: "Ready after" in node.output)
    assert [(each.level, each.code) for each in node.state.findings] == [("warning", "state-corrupt")]


def test_a_second_supervisor_leaves_the_first_alone(supervised):
    first = supervised()
    first.reaches(status="ready")
    assert supervised().exit_status() == 1
    assert "[already-running]" in first.output
    assert first.reaches(status="ready").boots == 1


def test_it_returns_after_a_power_cut_but_not_into_a_boot_that_keeps_freezing_the_host(supervised):
    node = supervised([{}, {}, {"stall": "Loading model"}], hold=True)
    for moment in ({"status": "ready"}, {"status": "ready"}, {"phase": "weights"}, {"phase": "weights"}):
        node.reaches(**moment)
        node.kill()
        assert not node.state.alive
        node.start()
    node.reaches(status="failed")
    assert (node.errors, len(node.boots)) == (["interrupted"], 4)

    node.process.terminate()
    node.exit_status()
    node.start()
    node.reaches(phase="weights")


def test_a_killed_supervisor_takes_the_server_along(supervised):
    node = supervised()
    node.reaches(status="ready")
    server = node.boots[0]["pids"][0]
    assert server in node.leftovers()
    node.process.kill()
    node.until(lambda: server not in node.leftovers())
