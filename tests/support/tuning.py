"""A recipe that serves on the tunable stand-in, for `tune` to work on."""

import subprocess
import time
from contextlib import contextmanager

from tests.support import scripted_tunable
from tests.support.scripted_native import ScriptedNative

SMALL = ("--prompt-tokens=100", "--output-tokens=16", "--runs=2", "--warmup=0")


class Tunable(ScriptedNative):
    def __init__(self, folder):
        super().__init__(folder)
        scripted_tunable.install(self.venv / "bin")
        self.cli.env["SPARKSERVE_CONFIG"] = str(folder / "config")
        with self.cli.env_file.open("a") as file:
            file.write(f"WARM_UP_REQUESTS=0\nMAX_RESTARTS=0\nMAX_NUM_SEQS=2\nPORT={self.port}\n")
        self.cli.env["SCRIPTED_ENGINE_DIR"] = str(folder)

    def tuning(self, values, *more):
        config = f"--config={self.cli.env_file}"
        return ("tune", self.recipe, config, "--native", f"--try=MAX_NUM_SEQS={values}", *SMALL, *more)

    @property
    def boots(self):
        return [int(word) for word in (self.folder / "boots").read_text().split()]

    @contextmanager
    def held_at(self, value, words):
        """Run a command until it measures the trial of this value, and yield its process."""
        hold, held = self.folder / "hold", self.folder / "held"
        hold.write_text(str(value))
        held.unlink(missing_ok=True)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(self.cli.argv(*words), env=self.cli.env, cwd=self.folder, **pipes) as process:
            try:
                while not held.exists():
                    assert process.poll() is None, process.communicate()
                    time.sleep(0.05)
                yield process
            finally:
                hold.unlink()
                process.kill()


@contextmanager
def tunable(folder):
    rig = Tunable(folder)
    try:
        yield rig
    finally:
        rig.cli.run("stop")
