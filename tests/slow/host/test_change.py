"""Changes that fail, beside the real engine in its container."""

import errno
import os
import subprocess

import pytest

from tests.support.contained import docker, ordinary_user
from tests.support.serving import BASE_IMAGE

KEY = "key-of-the-earlier-server"


@pytest.fixture(scope="module")
def user(demo_image):
    if os.getuid():
        pytest.skip("a state disk that can be filled needs root")
    with ordinary_user() as user:
        (user.hub.parent / "token").touch(0o600)  # root's, as after a login in a root container
        user.cli.state.mkdir()
        options = f"size=8m,uid={user.uid}"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", user.cli.state], check=True)
        try:
            user.start(API_KEY=KEY)
            yield user
        finally:
            user.cli.run("stop", status=None)
            subprocess.run(["umount", user.cli.state], check=True)


def test_a_full_state_disk_is_named_and_the_server_stays(user):
    filler = user.cli.state / "filler"
    try:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            filler.write_bytes(bytes(9 << 20))
        said = user.is_refused_and_still_served()
    finally:
        filler.unlink()
    assert f"{user.folder}: No space left on device [state-unwritable]" in said


def test_a_container_that_docker_would_not_start_is_found_out_first(user):
    user.override(devices=["/dev/no-such-device"])
    try:
        assert "/dev/no-such-device" in user.is_refused_and_still_served()
    finally:
        user.override()
    name = user.home.name
    docker("create", f"--name={name}", BASE_IMAGE, "true")
    try:
        assert "[name-in-use]" in user.is_refused_and_still_served(CONTAINER_NAME=name)
    finally:
        docker("rm", name)


def test_after_a_boot_that_fails_late_the_earlier_server_answers(user):
    """Only the loading of the weights shows that they are narrower than these layers."""
    said = user.start("--", "--hf-overrides", '{"intermediate_size": 2048}', status=1).stderr
    assert "--hf-overrides: not set -> " in said and "API_KEY: " in said and KEY not in said, said
    assert "exceeds dimension size" in said.rpartition("\nerror: ")[2] and "[rolled-back]" in said, said
    assert user.key == KEY and user.knows_paris()
    assert "exceeds dimension size" in user.cli.run("logs", "--first-failure").stdout
    user.becomes("healthy")
