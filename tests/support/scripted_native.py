"""`sparkserve run --native` with the real launcher and supervisor, in a venv whose `vllm` is scripted."""

import json
import shlex
import subprocess
import sys
from contextlib import contextmanager

import requests

from sparkserve.image.fingerprint import lock_digest
from sparkserve.image.finish import write_build_info
from sparkserve.lock.targets import running_target, target_for
from sparkserve.protocol.state import read_state
from tests.support import scripted_engine
from tests.support.checkpoints import write_checkpoint
from tests.support.scripted_nodes import write_program
from tests.support.serving import ROOT, Cli, free_port

NAME = "mine"


def script(**boot):
    """The option that tells the scripted engine how to boot."""
    return f"-eSCRIPTED_ENGINE={json.dumps([boot])}"


class ScriptedNative:
    def __init__(self, folder):
        self.folder, self.port, self.home = folder, free_port(), folder / "home"
        target = target_for(running_target().machine, running_target().python)
        self.venv = self.home / "venvs" / f"{lock_digest(ROOT / 'wheels.lock')[:12]}-{target}"
        scripted_engine.install(self.venv / "bin")
        write_program(self.venv / "bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        write_build_info(self.venv, "scripted", "scripted")
        self.model = write_checkpoint(folder / "model")
        self.recipe = self.write_recipe(NAME, self.model)
        self.cli = Cli(
            folder,
            SPARKSERVE_HOME=self.home,
            HF_HOME=folder / "hf",
            DOCKER_HOST=f"unix://{folder}/no-engine.sock",
        )
        self.cli.env_file.write_text("MEMORY_GUARD_MIB=1\nRESTART_DELAY=0\n")

    def write_recipe(self, name, model):
        (path := self.folder / f"{name}.yaml").write_text(
            f"format: 1\nmodel: {{repo: {model}}}\ndevice: cpu\n"
        )
        return path

    def words(self, *more):
        return (self.recipe, "--native", "-d", f"--port={self.port}", *more)

    def run(self, *more, status=0):
        return self.cli.run("run", *self.words(*more), status=status, timeout=120)

    @contextmanager
    def spawn(self, *more, detach=True, stderr=subprocess.PIPE):
        argv = self.cli.argv("run", *(word for word in self.words(*more) if detach or word != "-d"))
        argv = ["env", "--default-signal=HUP", *argv]  # the tests may run under nohup
        with subprocess.Popen(argv, env=self.cli.env, cwd=self.folder, stderr=stderr, text=True) as launcher:
            try:
                yield launcher
            finally:
                launcher.kill()  # after a failed assertion it would wait for as long as its fault lasts

    @property
    def state(self):
        return read_state(self.cli.state / NAME)

    def served_name(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1/models"
        reply = requests.get(url, headers={"Authorization": f"Bearer {key}"}, timeout=30)
        return reply.json()["data"][0]["id"]
