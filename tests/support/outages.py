"""A first download through `entrypoint --hold`, as Compose runs it, from a mock Hub that fails."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from sparkserve.protocol.state import read_state
from tests.support import scripted_engine
from tests.support.checkpoints import FIRST, checkpoint_files
from tests.support.mock_hub import REPO, MockHub
from tests.support.serving import clean_environment, free_port
from tests.support.supervised import eventually

KEPT = 2000
_MAIN = """
import sys
from sparkserve.cli.main import main
{}
sys.exit(main(["entrypoint", "--hold", "mine.yaml"]))
"""


class FirstDownload:
    def __init__(self, folder, hub):
        self.folder, self.hub, self.log = folder, hub, folder / "log"

    def until(self, condition):
        return eventually(condition, 180, self.log.read_text)

    def lose_the_hub_in_mid_file(self, seconds=0, until=lambda: True):
        partial = "hf/hub/*/sparkserve/partial/*"
        self.until(lambda: FIRST not in self.hub.stall_at and any(self.folder.glob(partial)))
        with self.hub.away():
            time.sleep(seconds)
            self.until(until)
            assert read_state(self.folder / "state/mine").status == "starting"

    def ends_in_a_server(self):
        self.until(lambda: (state := read_state(self.folder / "state/mine")) and state.healthy)
        (snapshot,) = self.folder.glob("hf/hub/*/snapshots/*")
        assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == checkpoint_files()


@contextmanager
def first_download(folder, *, stall_at=(), silences=(), code="", **settings):
    """`code` runs first, in the entrypoint's process."""
    (folder / "mine.yaml").write_text(f"format: 1\nmodel: {{repo: {REPO}}}\ndevice: cpu\n")
    with MockHub() as hub, (folder / "log").open("w") as log:
        hub.publish(checkpoint_files())
        hub.stall_at.update(stall_at)
        hub.silences.update(silences)
        env = clean_environment(
            PATH=f"{scripted_engine.install(folder / 'bin').parent}:{os.environ['PATH']}",
            CUTE_DSL_ARCH="sm_121a",
            PORT=free_port(),
            MEMORY_GUARD_MIB=1,
            HF_ENDPOINT=hub.url,
            HF_HOME=folder / "hf",
            HF_HUB_CACHE=folder / "hf/hub",
            SPARKSERVE_HOME=folder / "home",
            SPARKSERVE_STATE=folder / "state",
            **settings,
        )
        command = [sys.executable, "-P", "-c", _MAIN.format(code)]
        with subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log) as entrypoint:
            try:
                yield FirstDownload(folder, hub)
            finally:
                entrypoint.terminate()
