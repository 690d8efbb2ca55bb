"""Every way that a tuning can end, with the real launcher and supervisor on a scripted engine."""

import signal

import pytest

from tests.support.serving import listens
from tests.support.tuning import tunable


@pytest.fixture
def rig(tmp_path):
    with tunable(tmp_path) as rig:
        yield rig


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_shows_the_trials_so_far_and_puts_the_server_back(rig, ending):
    rig.run()
    with rig.held_at(8, rig.tuning("8,2")) as process:
        process.send_signal(ending)
        printed, said = process.communicate(timeout=120)
    assert process.returncode == 130 and "`MAX_NUM_SEQS=2`" in printed and "to resume" in said
    assert rig.boots == [2, 8, 2] and rig.state.healthy
    assert "1 trial and 2 boots to go: about" in rig.cli.run(*rig.tuning("8,2", "--dry-run")).stdout
    assert "2 trials" in rig.cli.run(*rig.tuning("8,2", "--dry-run", "--runs=3")).stdout


def test_the_server_comes_back_when_ctrl_c_ends_the_reader_too(rig):
    rig.run()
    with rig.held_at(8, rig.tuning("8,2")) as process:
        process.stdout.close()
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        process.wait(120)
    assert rig.boots == [2, 8, 2] and rig.state.healthy


def test_stop_ends_the_tuning_and_restart_brings_the_users_own_launch(rig):
    rig.run()
    with rig.held_at(8, rig.tuning("8,4")) as process:
        rig.cli.run("stop")
        assert "[cancelled]" in process.communicate(timeout=120)[1]
    assert rig.boots == [2, 8] and not listens(rig.port)
    rig.cli.run("restart")
    assert rig.boots == [2, 8, 2]


def test_a_start_after_a_killed_tuning_is_the_one_to_put_back(rig):
    rig.run()
    with rig.held_at(8, rig.tuning("8,3")) as process:
        process.kill()
    rig.run("-eMAX_NUM_SEQS=5")
    rig.cli.run(*rig.tuning("8,3"))
    assert rig.boots == [2, 8, 5, 8, 3, 5]
    rig.cli.run("restart", "--previous")


def test_rounds_take_turns_resume_and_spare_a_trial_that_failed(rig):
    rig.run()
    words = rig.tuning("3,8,2", "--rounds=2")
    assert "6 trials and 6 boots" in rig.cli.run(*words, "--dry-run").stdout
    with rig.held_at(8, words) as process:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=120)
    assert rig.boots == [2, 3, 8, 2]
    document = rig.cli.json(*words)
    assert rig.boots[4:] == [8, 2, 8, 2] and rig.state.healthy
    assert document["by_rounds"] and [len(each["runs"]) for each in document["ranked"]] == [2, 2]
    assert [each["values"] for each in document["unranked"]] == [{"MAX_NUM_SEQS": "3"}]


def test_with_no_server_before_there_is_none_after(rig):
    result = rig.cli.run(*rig.tuning("3,4"))
    assert "sparkserve set" in result.stderr and "- `MAX_NUM_SEQS=3`: " in result.stdout
    assert rig.boots == [3, 4] and not listens(rig.port)
    assert not (rig.folder / "config/settings").exists()


def test_a_server_that_could_not_be_put_back_is_left_alone(rig):
    rig.run()
    next(rig.home.glob("launches/*/*.json")).unlink()
    assert "[no-way-back]" in rig.cli.run(*rig.tuning("8,4"), status=1).stderr
    assert rig.boots == [2] and rig.state.healthy
