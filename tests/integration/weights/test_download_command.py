import hashlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.checkpoints import FIRST, checkpoint_files, safetensors_bytes, write_checkpoint
from tests.support.mock_hub import REPO

KEPT = 2**20


@pytest.fixture
def download(env, tmp_path):
    """Starts the command, with the cache and the Hub's address in a settings file."""
    recipe = {"format": 1, "model": {"repo": REPO}, "drafter": {"repo": f"{REPO}-draft"}, "device": "cpu"}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    (tmp_path / "env").write_text("".join(f"{name}={value}\n" for name, value in env.items()))
    command = [
        sys.executable,
        "-m",
        "sparkserve",
        "download",
        tmp_path / "mine.yaml",
        "--config",
        tmp_path / "env",
    ]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*command, *arguments], env=inherited, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_download_resumes_inside_the_file_and_at_its_commit(hub, download, tmp_path, stop, status):
    shard = safetensors_bytes({"a": 2 * KEPT})
    commit = hub.publish({**checkpoint_files(), FIRST: shard})
    partial = f"hf/hub/*/sparkserve/partial/{hashlib.sha256(shard).hexdigest()}"
    hub.stall_at[FIRST] = KEPT
    first, deadline = download(), time.monotonic() + 60
    while KEPT not in map(os.path.getsize, tmp_path.glob(partial)):
        assert first.poll() is None, first.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)
    first.send_signal(stop)
    assert "Traceback" not in first.communicate(timeout=30)[1]
    assert first.returncode == status

    newer = hub.publish(checkpoint_files())
    second = download("--json")
    models = json.loads(second.communicate()[0])["models"]
    assert second.returncode == 0
    assert [(model["repo"], model["commit"]) for model in models] == [
        (REPO, commit),
        (f"{REPO}-draft", newer),
    ]
    assert (FIRST, KEPT) in hub.downloads


def test_a_local_model_is_not_downloaded_and_a_refusal_is_json(hub, download, tmp_path):
    hub.token = "hf_secret"
    process = download("--json", "-e", f"MODEL_PATH={write_checkpoint(tmp_path / 'local')}")
    (finding,) = json.loads(process.communicate()[0])["findings"]
    assert process.returncode == 1
    assert finding["message"].startswith(f"{REPO}-draft is gated")
