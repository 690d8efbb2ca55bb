"""The real demo in its container, started with `sparkserve run` by a user who is not root.

Each user has a checkout, caches and a state folder of their own, so tests may damage any of them.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml

from sparkserve.host.compose import project_name
from sparkserve.image.fingerprint import project_files
from sparkserve.protocol.state import boot_logs, read_state
from sparkserve.recipes.catalogue import load_recipe
from sparkserve.weights.ensure import ensure_weights
from sparkserve.weights.needs import weights_of
from tests.support import scripted_engine
from tests.support.scripted_nodes import write_program
from tests.support.serving import BASE_IMAGE, BOOT_PATIENCE, DEMO_MODEL, ROOT, Cli, free_port
from tests.support.supervised import eventually

_SPARE_ID = 4321
_FIND_ENGINE = """
import psutil
print(*(each.pid for each in psutil.process_iter() if each.name().startswith("VLLM::EngineC")))
"""


def docker(*words):
    done = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def scripted_mounts(folder):
    """The volumes that put the scripted engine in vLLM's place. It may write to `folder`."""
    write_program(folder / "vllm", f'#!/bin/sh\nexec python -S {folder}/engine.py "$@"\n')
    shutil.copy(scripted_engine.__file__, folder / "engine.py")
    folder.chmod(0o777)
    return [f"{folder}:{folder}", f"{folder}/vllm:/opt/venv/bin/vllm:ro"]


def _as_ordinary_user():
    """Root's tests take a spare id in Docker's group. It may still read root's Python, but write nothing."""
    if os.getuid():
        return os.getuid(), os.getgid(), []
    endpoint = docker("context", "inspect", "--format={{.Endpoints.docker.Host}}")
    group = os.stat(endpoint.removeprefix("unix://")).st_gid
    ids = [f"--reuid={_SPARE_ID}", f"--regid={_SPARE_ID}", f"--groups={group}"]
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return _SPARE_ID, _SPARE_ID, ["setpriv", *ids, *reading]


class User:
    def __init__(self, home):
        self.home, self.checkout, self.port = home, home / "checkout", free_port()
        self.url, self.key = f"http://127.0.0.1:{self.port}", None
        self.hub, self.compiled, self.shm = home / "huggingface/hub", home / "compiled", home / "shm"
        self.uid, gid, prefix = _as_ordinary_user()

        others = {name: ROOT / name for name in ("compose.yaml", "recipes/demo.yaml")}
        for name, source in (project_files() | others).items():
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, self.checkout / name)
        (weights,) = weights_of(load_recipe(self.checkout / "recipes/demo.yaml").recipe)
        shared = ensure_weights(weights, os.environ).folder
        shutil.copytree(shared.parents[1], self.hub / shared.parents[1].name, symlinks=True)
        self.weights = self.hub / shared.relative_to(shared.parents[2])
        self.shm.mkdir()
        self.override()

        python = [sys.executable, "-P", "-m", "sparkserve"]
        source = {"PYTHONPATH": self.checkout / "entrypoint"}
        Cli(home, python, **source).run("image", "build", "demo", "--base", BASE_IMAGE)
        self.cli = Cli(
            home,
            [*prefix, *python],
            **source,
            HOME=home,
            XDG_CACHE_HOME=home / ".cache",
            SPARKSERVE_HOME=home / ".cache/sparkserve",
            HF_HOME=self.hub.parent,
            HF_HUB_CACHE=self.hub,
            DOCKER_CONFIG=os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"),
        )
        self.folder = self.cli.state / "demo"
        for path in (home, *home.rglob("*")):
            os.chown(path, self.uid, gid, follow_symlinks=False)
        self.compiled.mkdir()  # Root's, where the tests run as root, as a new volume is.

    def override(self, **service):
        """The compile cache and /dev/shm become folders that the tests can look into after a stop."""
        volumes = [f"{self.compiled}:/cache/compile", f"{self.shm}:/dev/shm"]
        document = {"services": {"demo": {"volumes": volumes, **service}}}
        (self.checkout / "compose.override.yaml").write_text(yaml.safe_dump(document))

    def start(self, *words, status=0, **settings):
        self.key = settings.get("API_KEY") if status == 0 else self.key
        # Other work on the machine must not trip the guard, and a busy one needs longer to stop.
        settings = {"MEMORY_GUARD_MIB": 1, "STOP_TIMEOUT": 20, "RESTART_DELAY": 0, **settings}
        self.cli.env_file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return self.cli.run("run", "demo", "--solo", "-d", "--port", self.port, *words, status=status)

    def is_refused_and_still_served(self, *words, **settings):
        """Try a start that cannot work, and return what the launcher said."""
        before = self.inspect()["State"]["StartedAt"]
        said = self.start(*words, status=1, **settings).stderr
        assert "Stopping" not in said and self.inspect()["State"]["StartedAt"] == before, said
        assert self.knows_paris()
        return said

    @property
    def containers(self):
        ours = f"--filter=label=com.docker.compose.project={project_name('demo', self.cli.state)}"
        return docker("ps", "--all", "--quiet", ours).split()

    @property
    def container(self):
        (only,) = self.containers
        return only

    def inspect(self):
        return json.loads(docker("inspect", self.container))[0]

    @property
    def state(self):
        return read_state(self.folder)

    @property
    def logs(self):
        return [path.read_text(errors="replace") for path in boot_logs(self.folder)]

    def until(self, condition):
        return eventually(condition, BOOT_PATIENCE, lambda: self.logs[-1][-6000:], pause=0.5)

    def becomes(self, health):
        self.until(lambda: self.inspect()["State"]["Health"]["Status"] == health)

    def is_ready_again(self, after):
        """Waits for a boot later than the one that the state `after` tells of."""

        def ready():
            state = self.state
            assert state.status != "failed", self.logs[-1][-6000:]
            return state.healthy and state.status_since > after.status_since

        self.until(ready)

    def python(self, code):
        """Runs in the container, as the user."""
        return docker("exec", f"--user={self.uid}", self.container, "python", "-c", code)

    def signal_engine(self, number):
        (pid,) = self.python(_FIND_ENGINE).split()
        self.python(f"import os; os.kill({pid}, {int(number)})")

    def kill_supervisor(self):
        """The container ends with it, and may take the command that kills along."""
        kill = ["python", "-c", f"import os; os.kill({self.state.pid}, 9)"]
        subprocess.run(["docker", "exec", f"--user={self.uid}", self.container, *kill], timeout=300)

    def docker_logs(self):
        return subprocess.check_output(
            ["docker", "logs", self.container], stderr=subprocess.STDOUT, text=True
        )

    def processes(self):
        """Command lines, by the host's process id."""
        rows = docker("top", self.container, "-ww", "-o", "pid,args").splitlines()[1:]
        return {int(pid): command for pid, command in (row.split(maxsplit=1) for row in rows)}

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        body = {"model": DEMO_MODEL, "temperature": 0, **body}
        reply = requests.post(self.url + path, json=body, headers=headers, timeout=BOOT_PATIENCE)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def knows_paris(self):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = self.post("/v1/chat/completions", messages=question, max_tokens=12)
        return "Paris" in reply["choices"][0]["message"]["content"]

    def strangers_files(self):
        """What is not the user's, in their caches and state folder."""
        folders = (self.hub.parent, self.compiled, self.cli.state)
        return [path for folder in folders for path in folder.rglob("*") if path.lstat().st_uid != self.uid]


@contextmanager
def ordinary_user():
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="sparkserve-user-") as home:
        user = User(Path(home))
        try:
            yield user
        finally:
            for container in user.containers:
                docker("rm", "--force", "--volumes", container)
