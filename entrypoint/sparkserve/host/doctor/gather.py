"""Collects a host's facts with one shell script, so that a worker needs only SSH and one round trip."""

import shlex
import subprocess
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path

from sparkserve.base.findings import refuse
from sparkserve.base.trace import show_command
from sparkserve.host.doctor.facts import HostFacts
from sparkserve.host.doctor.parse import parse_facts

Runner = Callable[[str, float], str]
"""Runs a POSIX shell script within so many seconds and returns its standard output."""

LOAD_SECONDS = 4
_TIMEOUT_SECONDS = 180
"""More than the sum of the limits that the script puts on its tools."""


def shell_runner(command: Sequence[str]) -> Runner:
    """A runner from a command that reads a script on standard input, such as `ssh NODE sh -s`."""

    def run(script: str, timeout: float) -> str:
        show_command(command, script)
        try:
            done = subprocess.run(
                command,
                input=script,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
            )
        except (OSError, subprocess.TimeoutExpired) as problem:
            cause = str(problem)
        else:
            if done.returncode == 0:
                return done.stdout
            cause = done.stderr.strip()[-300:] or f"exit status {done.returncode}"
        raise refuse(
            "doctor-cannot-run",
            f"The host could not be checked: {cause}",
            f"Make sure that `echo true | {shlex.join(command)}` succeeds without asking anything.",
        )

    return run


run_locally = shell_runner(["sh", "-s"])


def script(*, paths: Sequence[Path | str] = (), docker: bool = True, load: bool = False) -> str:
    """Write the script that gathers the facts. In `paths`, `~/` is the home of the host that runs it."""
    package = files("sparkserve.host.doctor")
    gpu_load = package.joinpath("gpu_load.py").read_text(encoding="utf-8") if load else ""
    return "\n".join(
        [
            f"with_docker={int(docker)}",
            f"load_seconds={LOAD_SECONDS if load else 0}",
            f"gpu_load={shlex.quote(gpu_load)}",
            f"set -- {shlex.join(map(str, paths))}",
            package.joinpath("gather.sh").read_text(encoding="utf-8"),
        ]
    )


def gather(
    runner: Runner = run_locally, *, paths: Sequence[Path | str] = (), docker: bool = True, load: bool = False
) -> HostFacts:
    return parse_facts(runner(script(paths=paths, docker=docker, load=load), _TIMEOUT_SECONDS))
