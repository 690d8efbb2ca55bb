"""Layers, mounts and an image's own command, on a small image whose vLLM is the scripted stand-in."""

import json
import os
import socket
import zipfile
from pathlib import Path

import pytest
import requests
import yaml

from sparkserve.protocol.state import read_state
from tests.support import scripted_engine
from tests.support.images import docker, file_hashes
from tests.support.serving import free_port
from tests.support.supervised import eventually
from tests.support.wheels import make_wheel, sha256

DOCKERFILE = """\
FROM {base}
RUN --mount=target=/build python3 -m venv --without-pip /opt/theirs \\
    && cd /opt/theirs/lib/python3*/site-packages && cp /build/engine vllm.py && cp /build/pydantic . \\
    && mv pydantic pydantic.py && install -m 755 /build/start /opt/start
ENV VLLM_BUILD_URL=""
WORKDIR /workspace/vllm
ENTRYPOINT ["/opt/start"]
"""
# Like a community image's: it writes where only root may, takes no arguments, and listens everywhere.
START = """\
#!/bin/sh
set -e
echo "$LENGTH" > /opt/patched-at-start
echo kept > /models/merged
export SCRIPTED_ENGINE='[{}]' SCRIPTED_ENGINE_DIR=/models
exec /opt/theirs/bin/python -m vllm serve org/model --host 0.0.0.0 --port 8000
"""


@pytest.fixture
def theirs(owner, base_image):
    engine = Path(scripted_engine.__file__).read_text()
    owner.build_image(
        DOCKERFILE.format(base=base_image), engine=engine, start=START, pydantic="raise SystemExit('theirs')"
    )
    owner.env |= {"HF_HOME": str(owner.folder / "hf"), "HF_HUB_CACHE": str(owner.folder / "hf/hub")}
    image = {
        "name": owner.image,
        "python": "/opt/theirs/bin/python",
        "command": ["/opt/start"],
        "port": 8000,
        "folders": ["/models"],
    }
    recipe = {"format": 1, "model": {"repo": "org/model", "download": False}, "device": "cpu", "image": image}
    recipe |= {"settings": {"MAX_MODEL_LEN": 100}, "env": {"LENGTH": "{{ MAX_MODEL_LEN }}"}}
    owner.write = lambda **more: owner.recipe.write_text(yaml.safe_dump(recipe | more))
    return owner


def test_an_own_command_runs_behind_our_address_as_the_user(theirs):
    wheel = make_wheel(theirs.folder / "wheels", "extra", "2.0")
    theirs.mod("first", 'echo first >> "$WORKSPACE_DIR/order"\r\n')
    with zipfile.ZipFile(theirs.folder / "second.zip", "w") as archive:
        archive.writestr("run.sh", '#!/bin/sh\ncat note >> "$WORKSPACE_DIR/order"\n')
        archive.writestr("note", "second\n")
    theirs.write(
        script_mods=["mods/first"], wheels=[{"name": "extra", "version": "2.0", "sha256": [sha256(wheel)]}]
    )
    uid = os.getuid() or 4321
    override = ["-e", "MAX_MODEL_LEN=2K", "--apply-mod", "second.zip", "--pids-limit", "500"]
    override += ["-v", f"{theirs.folder / 'wheels'}:/data:ro", "--name", theirs.recipe.stem]
    if os.getuid() == 0:  # Become a user who is not root, as the launcher of such a user would have it.
        (theirs.folder / "site").mkdir()
        (theirs.folder / "site/sitecustomize.py").write_text(f"import os\nos.getuid = lambda: {uid}\n")
        theirs.env["PYTHONPATH"] = str(theirs.folder / "site")

    with theirs.serving(theirs.recipe, *override) as start:
        assert requests.get(f"{start.url}/v1/models", timeout=60).json()["data"][0]["id"] == "org/model"
        details = json.loads(docker("inspect", theirs.recipe.stem))[0]
        published = {"HostIp": "127.0.0.1", "HostPort": start.url.rpartition(":")[2]}
        assert details["HostConfig"]["PortBindings"] == {"8000/tcp": [published]}
        assert details["HostConfig"]["PidsLimit"] == 500
        script = "cat order /opt/patched-at-start; ls /data; "
        script += "/opt/theirs/bin/python -c 'import extra; print(extra.VERSION)'"
        assert docker("exec", theirs.container, "sh", "-c", script).split() == [
            "first",
            "second",
            "2048",
            wheel.name,
            "2.0",
        ]

        folder = theirs.state / theirs.recipe.stem
        before = read_state(folder).started_at
        docker("restart", theirs.container)  # as a reboot does
        eventually(
            lambda: (state := read_state(folder)).healthy and state.started_at > before,
            120,
            lambda: theirs.run("logs").stdout,
        )
    merged = theirs.folder / "hf/sparkserve" / theirs.recipe.stem / "models/merged"
    assert merged.stat().st_uid == uid

    with_mods, with_entrypoint = theirs.layers
    outside_ours = "/opt/theirs /usr/local /usr/lib/python3"
    assert file_hashes(with_entrypoint, outside_ours) == file_hashes(with_mods, outside_ours)


def test_a_failing_mod_or_a_wrong_wheel_is_fatal(theirs):
    theirs.mod("broken", "#!/bin/sh\necho the patch does not apply\nexit 3\n")
    theirs.write(script_mods=["broken"])
    failed = theirs.run("run", theirs.recipe, "--port", free_port(), status=1).stderr
    assert "the patch does not apply" in failed
    assert "error: the mod broken failed with status 3" in failed
    assert docker("image", "ls", "--quiet", theirs.layers[0]) == ""

    make_wheel(theirs.folder / "wheels", "extra")
    theirs.write(wheels=[{"name": "extra", "version": "1.0", "sha256": ["0" * 64]}])
    theirs.env["PIP_NO_INDEX"] = "1"
    assert "[wheel-unavailable]" in theirs.run("run", theirs.recipe, "--build-only", status=1).stderr


def test_an_absent_local_tag_is_explained(owner):
    owner.mod("patch", "true")
    owner.recipe.write_text(
        f"recipe_version: 1\ncontainer: {owner.image}\nmods: [mods/patch]\ncommand: vllm serve a/b\n"
    )
    refused = owner.run("run", owner.recipe, status=1).stderr
    assert f"error: {owner.image} " in refused
    assert "--skip-mods all" in refused


def test_an_image_that_cannot_be_pulled_or_has_no_vllm_is_refused(owner, base_image):
    owner.recipe.write_text("recipe_version: 1\ncontainer: vllm-node\ncommand: vllm serve a/b\n")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{closed.getsockname()[1]}/vllm:latest"
        assert (
            "[image-unavailable]"
            in owner.run("run", owner.recipe, "--build-only", "-t", image, status=1).stderr
        )
    assert "has no vLLM" in owner.run("run", owner.recipe, "--build-only", "-t", base_image, status=1).stderr
