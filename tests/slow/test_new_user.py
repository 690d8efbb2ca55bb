"""Each way of getting sparkserve, from nothing but Python to a streamed reply."""

import signal
import subprocess
import sys

import pytest

from tests.support.checkout import build_wheel, copy_checkout
from tests.support.serving import Cli, assert_chats, free_port, listens


@pytest.fixture
def clone(tmp_path):
    source = copy_checkout(tmp_path / "source")
    author = ("-c", "user.name=sparkserve", "-c", "user.email=sparkservelocalhost")
    for words in (("init", "--quiet"), ("add", "."), (*author, "commit", "--quiet", "--message=Copy")):
        subprocess.run(["git", *words], cwd=source, check=True)
    return source


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", requirement], check=True)
    return Cli(folder, [folder / "venv/bin/sparkserve"])


def test_a_wheel_serves_in_a_container(demo_image, clone, tmp_path):
    cli = install(tmp_path, build_wheel(clone, tmp_path))
    with cli.serving("demo") as start:
        assert_chats(start.url)
        assert cli.json("status")[0]["mode"] == "container"


def test_a_git_url_serves_natively_when_the_base_image_cannot_be_had(docker_engine, clone, tmp_path):
    cli = install(tmp_path, f"git+{clone.as_uri()}")
    with cli.serving("demo", "-e", f"DEMO_BASE_IMAGE=127.0.0.1:{free_port()}/absent") as start:
        assert "Running natively, without a container: the base image" in start.result.stderr
        assert_chats(start.url)


def test_a_clone_sets_itself_up_and_ctrl_c_stops_its_server(clone, tmp_path):
    port = free_port()
    command = [clone / "run-recipe.sh", "demo", "--solo", "--native", f"--port={port}"]
    with subprocess.Popen(command, env=Cli(tmp_path).env, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert "demo is ready" in run.stdout.readline()
            assert_chats(f"http://127.0.0.1:{port}")
        finally:
            run.send_signal(signal.SIGINT)
    assert run.returncode == 0 and not listens(port)
