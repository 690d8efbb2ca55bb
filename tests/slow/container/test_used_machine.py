"""Real containers on a machine that others have used, with the scripted engine and a mock Hub."""

import json
import os
import subprocess

import pytest

from tests.support.checkout import Compose
from tests.support.checkpoints import checkpoint_files
from tests.support.contained import ordinary_user, scripted_mounts
from tests.support.mock_hub import REPO, MockHub
from tests.support.serving import free_port
from tests.support.supervised import eventually

UID = 4321
RECIPE = f"format: 1\nmodel: {{repo: {REPO}}}\ndevice: cpu\n"

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="the files must be root's")


def leave_as_a_root_container_would(home):
    for name in ("hub/models--other--model/blobs", "hub/.locks", "modules", "xet"):
        (home / name).mkdir(parents=True)
    (home / "token").write_text("hf_roots_own")
    (home / "token").chmod(0o600)
    home.chmod(0o700)


@pytest.fixture(scope="module")
def project(demo_image, tmp_path_factory):
    compose = Compose(tmp_path_factory.mktemp("compose"))
    (compose.checkout / "mine.yaml").write_text(RECIPE)
    (compose.checkout / "json.py").write_text("raise SystemExit('a script of the user was imported')")
    mounts = scripted_mounts(engine := tmp_path_factory.mktemp("engine"))
    compose.engine = engine
    (compose.checkout / "compose.override.yaml").write_text(
        f"services: {{vllm: {{gpus: !reset null, ulimits: !reset null, volumes: {json.dumps(mounts)}}}}}"
    )
    yield compose
    compose.down("--rmi=all")


@pytest.fixture
def compose(project, tmp_path):
    project.home = tmp_path / "huggingface"
    leave_as_a_root_container_would(project.home)
    folders = {
        "HF_HOME": project.home,
        "HF_HUB_CACHE": project.home / "hub",
        "SPARKSERVE_STATE": tmp_path / "state",
    }
    project.env |= {name: str(path) for name, path in folders.items()} | {"SPARKSERVE_USER": f"{UID}:{UID}"}
    with MockHub() as hub:
        hub.publish(checkpoint_files())
        project.env["HF_ENDPOINT"] = hub.url
        project.settings(f"RECIPE=mine.yaml\nPORT={free_port()}\nSCRIPTED_ENGINE_DIR={project.engine}\n")
        yield project
    project.down()


def test_a_cache_that_is_roots_serves_a_new_model_and_roots_files_stay_roots(compose):
    compose("up", "--wait")
    owners = {path.name: path.stat().st_uid for path in (compose.home / "hub").iterdir()}
    assert owners == {"models--org--model": UID, "models--other--model": 0, ".locks": UID}
    assert (compose.home / "token").stat().st_uid == 0
    env = json.loads((compose.engine / "boot-1.json").read_text())["env"]
    as_engine = ("exec", f"--user={UID}", *(f"-e{name}={env[name]}" for name in env if "HF_" in name), "vllm")
    compose(*as_engine, "touch", f"{env['HF_MODULES_CACHE']}/a", f"{env['HF_XET_CACHE']}/a")
    own_download = f"import huggingface_hub as hub; hub.hf_hub_download('{REPO}-draft', 'config.json')"
    compose(*as_engine, "env", "-u", "HF_HUB_OFFLINE", "python", "-P", "-c", own_download)


def test_a_closed_folder_with_other_uses_is_refused_with_a_command_that_works_and_nothing_loops(compose):
    (compose.home / "photos").mkdir()
    result = compose("up", check=False)
    said = result.stdout + result.stderr
    assert result.returncode and "[cache-not-writable]" in said and "Traceback" not in said, said
    assert compose.home.stat().st_uid == 0

    compose("up", "--detach", "--no-deps", "vllm")  # as Docker starts it after a reboot
    eventually(lambda: "stays up, unhealthy" in compose("logs", "vllm").stdout, 120, pause=1)
    assert compose.container("vllm")["RestartCount"] == 0

    command = said.partition("run `sudo ")[2].partition("`")[0]
    assert command.endswith(f" {compose.home}")
    subprocess.run(["sh", "-c", f"id() {{ echo {UID}; }}; {command}"], check=True)
    compose("restart", "vllm")
    compose("up", "--wait")


def test_a_failure_before_any_supervisor_holds_and_stops_cleanly(compose):
    compose("build", "check")
    compose("up", "--detach", "--no-deps", "vllm", SPARKSERVE_USER="nobody")
    eventually(lambda: "SPARKSERVE_USER=nobody is not a user" in compose("logs", "vllm").stdout, 120, pause=1)
    compose("stop", "vllm")
    held = compose.container("vllm")
    assert (held["RestartCount"], held["State"]["ExitCode"]) == (0, 0)


@pytest.fixture(scope="module")
def user(demo_image):
    with ordinary_user() as user:
        yield user


def test_the_launcher_refuses_a_cache_that_is_roots_before_it_builds(user):
    (user.home / "mine.yaml").write_text(RECIPE)
    (home := user.home / "roots/huggingface/hub").mkdir(parents=True)
    words = ("--verbose", "-d", f"--port={user.port}", f"-eHF_HOME={home.parent}", f"-eHF_HUB_CACHE={home}")
    said = user.cli.run("run", user.home / "mine.yaml", *words, status=1).stderr
    assert "[cache-not-writable]" in said and f'" {home.parent}`' in said and "docker" not in said, said


def test_the_launcher_hears_at_once_of_a_container_that_holds_without_a_state(user):
    user.override(volumes=[f"{user.compiled}:/cache/compile:ro"])
    said = user.start(status=1).stderr
    assert "[entrypoint-failed]" in said and "Read-only file system" in said, said
    assert user.containers == []


def test_the_launcher_mounts_a_cache_with_a_colon_in_its_name(user):
    user.override(volumes=[f"{user.compiled}:/cache/compile", *scripted_mounts(user.home / "engine")])
    home = user.hub.parent.rename(user.home / "a:b")
    user.start(HF_HOME=home, HF_HUB_CACHE=home / "hub")
    mounts = {mount["Destination"]: mount["Source"] for mount in user.inspect()["Mounts"]}
    assert mounts["/cache/huggingface"] == str(home) and user.state.healthy
