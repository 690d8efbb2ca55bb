"""Start sparkserve as a user would, with a state folder of its own."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.paths import project_root
from sparkserve.protocol.state import boot_logs, read_state
from sparkserve.recipes.catalogue import recipe_name

ROOT = project_root()
BASE_IMAGE = "sparkserve-base:local"
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOOT_PATIENCE = 900


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment(**more):
    """Without what the developer's shell, or importing vLLM in this process, may have set."""
    ours = (
        "VLLM_",
        "SPARKSERVE_MODS",
        "CUTE_",
        "OMP_",
        "TORCH",
        "TRITON_",
        "CUDA_",
        "PYTORCH_",
        "LD_PRELOAD",
    )
    settings = ("RECIPE", "PORT", "API_KEY", "BIND_ADDRESS", "MODEL_PATH", "CLUSTER_NODES")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(ours) and name not in settings
    }
    return kept | {name: str(value) for name, value in more.items()}


class Cli:
    """The `sparkserve` command. `run` reads `folder/.env` in place of the checkout's own."""

    def __init__(self, folder, command=(sys.executable, "-P", "-m", "sparkserve"), **env):
        self.folder, self.command = Path(folder), command
        self.state = self.folder / "state"
        self.env_file = self.folder / ".env"
        self.env_file.touch()
        self.home = self.folder / "config"
        folders = {"SPARKSERVE_STATE": self.state, "SPARKSERVE_CONFIG": self.home}
        self.env = clean_environment(**{**folders, "DEMO_BASE_IMAGE": BASE_IMAGE, **env})

    def argv(self, name, *words):
        config = [f"--config={self.env_file}"] if name in ("run", "check", "download") else []
        return [*map(str, self.command), name, *config, *map(str, words)]

    def run(self, name, *words, status=0, timeout=BOOT_PATIENCE):
        result = subprocess.run(
            self.argv(name, *words),
            env=self.env,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert "Traceback" not in result.stderr and "[internal-error]" not in result.stderr, result.stderr
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    def json(self, name, *words, **options):
        return json.loads(self.run(name, "--json", *words, **options).stdout)

    @contextmanager
    def serving(self, recipe, *words):
        """`run -d` on a free port, and `stop` afterwards."""
        port = free_port()
        words = (recipe, "-d", f"--port={port}", *words)
        try:
            yield Start(self, words, f"http://127.0.0.1:{port}", self.run("run", *words))
        finally:
            self.run("stop")
        assert not listens(port)


@dataclass
class Start:
    cli: Cli
    words: tuple
    url: str
    result: subprocess.CompletedProcess


def can_listen(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def assert_chats(url, key="none", model=DEMO_MODEL):
    """The official client gets a sensible reply, in several pieces."""
    from openai import OpenAI

    with OpenAI(base_url=f"{url}/v1", api_key=key) as client:
        stream = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            max_tokens=24,
            temperature=0,
            stream=True,
        )
        pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content]
    assert len(pieces) > 1 and "Paris" in "".join(pieces), pieces


@dataclass
class NativeServer:
    url: str
    folder: Path

    def log(self):
        return "".join(path.read_text(errors="replace") for path in boot_logs(self.folder))


@contextmanager
def native_server(recipe, folder, env=None):
    """The real entrypoint and engine, in this Python. A failed boot raises AssertionError with its log."""
    folder, port = Path(folder), free_port()
    server = NativeServer(f"http://127.0.0.1:{port}", folder / "state" / recipe_name(str(recipe)))
    settings = {"CUTE_DSL_ARCH": "sm_121a", "PORT": port, "SPARKSERVE_STATE": folder / "state"}
    settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with (folder / "entrypoint.log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "sparkserve", "entrypoint", str(recipe)],
            env=clean_environment(**settings | (env or {})),
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        deadline = time.monotonic() + BOOT_PATIENCE
        while not ((state := read_state(server.folder)) and state.healthy):
            assert process.poll() is None and time.monotonic() < deadline, Path(output.name).read_text()[
                -20_000:
            ]
            time.sleep(0.5)
        yield server
    finally:
        process.terminate()
        process.wait(60)
