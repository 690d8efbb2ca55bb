"""`disk`, `rm` and `prune` on weights, venvs, wheels and compile caches."""

import os
import pty
import subprocess
import time

import pytest

from sparkserve.lock.lockfile import load_lock
from sparkserve.weights.ensure import cached_snapshot, ensure_weights
from sparkserve.weights.source import Weights
from tests.support.checkpoints import FIRST, SECOND, checkpoint_files, safetensors_bytes
from tests.support.mock_hub import REPO, MockHub
from tests.support.scripted_native import NAME, ScriptedNative
from tests.support.serving import ROOT, listens

LONG_AGO = (time.time() - 90 * 86400,) * 2


class Machine(ScriptedNative):
    def __init__(self, folder, hub):
        super().__init__(folder)
        self.hub, self.repository = hub, folder / "hf/hub/models--org--model"
        self.cli.env = {name: value for name, value in self.cli.env.items() if not name.startswith("HF_")}
        self.cli.env |= {"HF_HOME": str(folder / "hf"), "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "1"}

    def download(self, size):
        """Fetch a new commit, which shares its first shard with the others."""
        commit = self.hub.publish(checkpoint_files() | {SECOND: safetensors_bytes({"b": size})})
        os.utime(ensure_weights(Weights(REPO, commit), self.cli.env, report=lambda _: None).folder, LONG_AGO)
        return commit

    def has(self, commit):
        return cached_snapshot(Weights(REPO, commit), self.cli.env) is not None

    def pin(self, commit):
        self.recipe.write_text(f"format: 1\nmodel: {{repo: {REPO}, revision: '{commit}'}}\ndevice: cpu\n")

    def put(self, name):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1000))
        return path


@pytest.fixture
def machine(tmp_path):
    with MockHub() as hub:
        machine = Machine(tmp_path, hub)
        yield machine
        machine.cli.run("stop")


def test_prune_leaves_what_runs_and_the_way_back_and_rm_takes_the_rest(machine):
    unused, earlier, current = (machine.download(size) for size in (5000, 6000, 7000))
    for commit in (earlier, current):
        machine.pin(commit)
        machine.run()
    pin = load_lock(ROOT / "wheels.lock").pins[0]
    wheels = (
        f"{pin.name.replace('-', '_')}-{pin.version}-py3-none-any.whl",
        "mine-1.0-1frozen00000000-py3-none-any.whl",
    )
    staying = [machine.put(f"wheelhouse/{name}") for name in wheels] + [machine.venv]
    going = [
        machine.put(name)
        for name in ("wheelhouse/old-1.0-py3-none-any.whl", "venvs/old/a", "compile/native-old/a")
    ]

    items = {item["name"]: item for item in machine.cli.json("disk")["items"]}
    assert items[f"{REPO}@{earlier[:12]}"]["recipes"] == items[str(machine.venv)]["recipes"] == [NAME]
    assert items[f"{REPO}@{unused[:12]}"]["bytes"] == len(safetensors_bytes({"b": 5000}))
    assert len(machine.cli.json("prune", "--dry-run")["items"]) == 4
    assert "[not-confirmed]" in machine.cli.run("prune", status=1).stderr
    assert "[still-running]" in machine.cli.run("rm", NAME, "--yes", status=1).stderr
    assert machine.has(unused) and all(path.exists() for path in going)

    machine.cli.run("prune", "--yes", "--older-than=1s")
    assert not machine.has(unused) and not any(path.exists() for path in going)
    assert machine.has(earlier) and machine.has(current) and all(path.exists() for path in staying)
    with machine.hub.away():
        machine.cli.run("restart", NAME, "--previous")
    assert listens(machine.port)

    machine.cli.run("stop")
    assert machine.cli.json("prune", "--yes")["items"] == []
    assert "the current lock's" in machine.cli.run("rm", NAME, "--yes").stderr
    assert not machine.repository.exists() and not (machine.cli.state / NAME).exists()
    assert machine.recipe.exists() and machine.venv.exists()


def test_files_that_sparkserve_did_not_fetch_stay(machine):
    commit = machine.download(5000)
    machine.pin(commit)
    snapshot = machine.repository / "snapshots" / commit
    (machine.repository / "sparkserve/downloaded" / (snapshot / FIRST).resolve().name).unlink()
    (snapshot / "notes.txt").write_text("mine")
    machine.cli.run("rm", machine.recipe, "--yes")
    assert (
        sorted(path.name for path in snapshot.iterdir()) == [FIRST, "notes.txt"]
        and (snapshot / FIRST).is_file()
    )
    assert "no record of downloading" in machine.cli.run("rm", f"{REPO}@{commit}", "--yes").stderr
    assert machine.cli.json("prune", "--yes", "--older-than=1s")["items"] == []


def test_a_fresh_download_without_a_recipe_is_left_and_a_question_is_asked_about_an_old_one(machine):
    commit = machine.download(5000)
    os.utime(snapshot := machine.repository / "snapshots" / commit)
    assert machine.cli.json("prune", "--dry-run")["items"] == []
    os.utime(snapshot, LONG_AGO)
    for answer, stays in ((b"\n", True), (b"y\n", False)):
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", buffering=0) as keys, open(terminal, "r+b", buffering=0) as tty:
            keys.write(answer)
            subprocess.run(
                machine.cli.argv("prune"), env=machine.cli.env, stdin=tty, stderr=tty, check=True, timeout=60
            )
        assert machine.has(commit) == stays


def test_nothing_is_removed_while_a_recipes_needs_are_unknown(machine):
    commit = machine.download(5000)
    machine.put("launches/000000000000/other.json")
    assert "[needs-unknown]" in machine.cli.run("prune", "--yes", status=1).stderr and machine.has(commit)
    assert "[state-corrupt]" in machine.cli.run("disk").stderr
