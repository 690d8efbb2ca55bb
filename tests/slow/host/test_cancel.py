"""Ctrl-C and `stop` at each step of a change, in real containers with the scripted engine."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.contained import ordinary_user, scripted_mounts
from tests.support.serving import listens

STEPS = {
    "trial container": " run --rm ",
    "stopping the earlier": "docker stop ",
    "removing the earlier": "docker rm ",
    "starting the new": " up --detach ",
    "booting": "starting: ",
}


@pytest.fixture(scope="module")
def user(demo_image):
    with ordinary_user() as user:
        user.override(volumes=[f"{user.compiled}:/cache/compile", *scripted_mounts(user.home / "engine")])
        yield user


def cancelled_change(user, step, cancel):
    """Begin a change whose boot never ends, and cancel it at a step. Returns its status and its messages."""
    user.start(SERVED_MODEL_NAME="good")
    stall = f"-eSCRIPTED_ENGINE={json.dumps([{'stall': 'Loading model'}])}"
    argv = user.cli.argv("run", "demo", "--verbose", "-d", f"--port={user.port}", stall)
    with subprocess.Popen(
        argv, env=user.cli.env, cwd=user.home, stderr=subprocess.PIPE, text=True, process_group=0
    ) as launcher:
        try:
            said = ""
            while STEPS[step] not in said:
                line = launcher.stderr.readline()
                assert line, said
                said += line
            time.sleep(0.3)  # so that Docker has the request
            cancel(launcher)
            said += launcher.communicate(timeout=300)[1]
        finally:
            launcher.kill()
    assert "Traceback" not in said, said
    return launcher.returncode, said


@pytest.mark.parametrize("step", STEPS)
def test_after_ctrl_c_the_earlier_launch_serves(user, step):
    status, said = cancelled_change(user, step, lambda launcher: os.killpg(launcher.pid, signal.SIGINT))
    assert status == 130 and user.state.healthy and user.state.models == ["good"], said
    assert listens(user.port) and len(user.containers) == 1, said


@pytest.mark.parametrize("step", STEPS)
def test_after_stop_nothing_is_left(user, step):
    status, said = cancelled_change(user, step, lambda _: user.cli.run("stop", "demo"))
    assert status == 1 and "[cancelled]" in said, said
    assert user.containers == [] and not listens(user.port) and user.cli.json("status") == [], said
