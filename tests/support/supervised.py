"""Runs the real supervisor in a process of its own, by default over the scripted engine."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sparkserve.protocol.state import boot_logs, read_state

ENGINE = Path(__file__).with_name("scripted_engine.py")
QUICK = {"probe_interval": 0.1, "restart_delay": 0, "stop_timeout": 2, "memory_guard_mib": 1}
RUNNER = """
import json, sys
from pathlib import Path
from sparkserve.container.supervisor.job import Job
from sparkserve.container.supervisor.main import supervise
from sparkserve.container.supervisor.shapes import Limits
from sparkserve.base.findings import *
from sparkserve.settings.supervision import Supervision
job = json.load(sys.stdin)
exec(job.pop("code"))
job |= {"state_dir": Path(job["state_dir"]), "tunables": Supervision(**job["tunables"])}
job["warm_up"] = Limits(*job["warm_up"]) if "warm_up" in job else None
sys.exit(supervise(Job(**job, prepare=globals().get("prepare"))))
"""


def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, timeout=60, explain=str, pause=0.03):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s\n{explain()}"
        time.sleep(pause)
    return result


class Supervised:
    """`boots` is the engine's script. `code` runs first, in the supervisor, and may define `prepare`."""

    def __init__(self, folder, boots=({},), *, tunables=(), code="", env=(), output=None, flags=(), **job):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.state_dir, self.output_file = folder, folder / "state", output or folder / "output"
        self.host = job.get("bind_address", "127.0.0.1")
        self.port = job.setdefault("port", unused_port())
        argv = [sys.executable, "-S", str(ENGINE), "serve", "org/model", "--served-model-name", "one", "two"]
        argv += ["--headless"] if job.get("rank") else ["--host", self.host, "--port", str(self.port)]
        self.job = {
            "recipe": "scripted",
            "argv": [*argv, *flags],
            "env": {"SCRIPTED_ENGINE": json.dumps(boots), "SCRIPTED_ENGINE_DIR": str(folder), **dict(env)},
            "state_dir": str(self.state_dir),
            "tunables": QUICK | dict(tunables),
            "code": code,
            **job,
        }
        self.start()

    def start(self):
        with open(self.output_file, "ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", RUNNER], stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        with self.process.stdin as pipe:
            pipe.write(json.dumps(self.job).encode())

    @property
    def state(self):
        return read_state(self.state_dir)

    @property
    def output(self):
        return Path(self.output_file).read_text(errors="replace")

    @property
    def logs(self):
        return [path.read_text(errors="replace") for path in boot_logs(self.state_dir)]

    @property
    def errors(self):
        return [finding.code for finding in self.state.findings if finding.level == "error"]

    @property
    def boots(self):
        """What the scripted engine recorded at each start."""
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("boot-*.json"))]

    @property
    def requests(self):
        """Each request to the scripted model, as its path and its body."""
        return list(map(json.loads, (self.folder / "requests.jsonl").read_text().splitlines()))

    def until(self, condition, timeout=60):
        return eventually(condition, timeout, lambda: self.output[-6000:])

    def reaches(self, timeout=60, **wanted):
        """Wait for this process's state to have these values, and return it."""

        def matching():
            state = self.state
            ours = state and state.pid == self.process.pid
            return state if ours and all(getattr(state, k) == v for k, v in wanted.items()) else None

        return self.until(matching, timeout)

    def exit_status(self):
        self.until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def script(self, **orders):
        body = json.dumps(orders).encode()
        with socket.create_connection((self.host, self.port), 30) as server:
            server.sendall(b"POST /script HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            while server.recv(4096):
                pass

    def leftovers(self):
        """The scripted engine's processes and shared-memory files that still exist."""
        found = [boot["shm"] for boot in self.boots if os.path.exists(boot["shm"])]
        for pid in (pid for boot in self.boots for pid in boot["pids"]):
            with suppress(psutil.NoSuchProcess):
                if "scripted_" in " ".join(psutil.Process(pid).cmdline()):
                    found.append(pid)
        return found

    def kill(self):
        """End the supervisor and its engine at once, as a power cut or `docker kill` does."""
        family = []
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            self.process.wait()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for leftover in self.leftovers():
            with suppress(ProcessLookupError, FileNotFoundError):
                os.kill(leftover, 9) if isinstance(leftover, int) else os.unlink(leftover)
        self.until(lambda: not self.leftovers())

    def close(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.kill()
