import json
import os

import pytest

from sparkserve.base.findings import Refusal, error
from sparkserve.container.supervisor.store import BootLog, lock_folder, write_state
from sparkserve.protocol.state import STATE_FILE, State, describe, health_check, read_state


def test_a_state_is_healthy_only_while_its_supervisor_lives(tmp_path):
    assert read_state(tmp_path) is None
    assert health_check(tmp_path) == 1
    lock = lock_folder(tmp_path)
    state = State("demo", status="ready", times={"weights": 1.5}, findings=[error("a", "b", "c")], alive=True)
    write_state(tmp_path, state)
    assert read_state(tmp_path) == state
    assert health_check(tmp_path) == 0
    os.close(lock)
    assert health_check(tmp_path) == 1
    assert describe(read_state(tmp_path)).startswith("gone")


def test_the_state_is_rewritten_in_place_on_a_full_disk(tmp_path):
    write_state(tmp_path, State("demo"))
    size = (tmp_path / STATE_FILE).stat().st_size
    (tmp_path / "state.json.new").symlink_to("/dev/full")
    write_state(tmp_path, State("demo", status="failed", findings=[error("a", "b" * 2000, "c")]))
    assert read_state(tmp_path).status == "failed"
    assert (tmp_path / STATE_FILE).stat().st_size == size


@pytest.mark.parametrize(
    "text",
    ["", "[]", "[" * 100_000, '{"format": 1}', '{"format": 1, "recipe": "a", "status_since": NaN}']
    + [
        json.dumps({"format": 1, "recipe": "a", **wrong})
        for wrong in ({"status": "fine"}, {"restarts": "1"}, {"times": {"a": None}}, {"findings": [{}]})
    ],
    ids=lambda text: text[-30:],
)
def test_a_damaged_state_is_refused_by_name(tmp_path, text):
    (tmp_path / STATE_FILE).write_text(text)
    with pytest.raises(Refusal, match=r"state\.json is damaged"):
        read_state(tmp_path)
    assert health_check(tmp_path) == 1


def test_new_fields_are_tolerated_and_a_new_format_is_not(tmp_path):
    (tmp_path / STATE_FILE).write_text('{"format": 1, "recipe": "a", "novelty": 1}')
    assert read_state(tmp_path).recipe == "a"
    (tmp_path / STATE_FILE).write_text('{"format": 2}')
    with pytest.raises(Refusal, match="has format 2"):
        read_state(tmp_path)


def test_a_boot_is_described_with_the_last_one_as_a_guide():
    last = {"start": 50, "weights": 3700}
    state = State(
        "a", status_since=0, phase="weights", phase_since=48, last_times=last, detail="7%", alive=True
    )
    assert describe(state, now=90) == (
        "starting: loading weights, 42s (last boot: 1h01m); 1m30s in all (last boot: 1h02m); 7%"
    )


def test_a_log_keeps_its_start_and_its_end_within_the_limit(tmp_path):
    (tmp_path / "logs").mkdir()
    log = BootLog(tmp_path, 4000)
    for number in range(5000):
        log.write(b"line %d\n" % number)
        assert log.path.stat().st_size <= 4000
    log.close()
    lines = log.path.read_text().splitlines()
    assert lines[:100] == [f"line {number}" for number in range(100)]
    assert lines[-90:] == [f"line {number}" for number in range(4910, 5000)]
