"""Native mode: the same entrypoint, in a venv installed from the same lock."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

from sparkserve.base.paths import PACKAGE, cache_root, project_root, state_root, working_folder
from sparkserve.host.native_processes import mark
from sparkserve.image.finish import write_mods_metadata
from sparkserve.plan.launch import Launch
from sparkserve.protocol.spec import spec_environment
from sparkserve.settings.rules import ENGINE_PREFIXES, HOST_VARIABLES

ENTRYPOINT_LOG = "entrypoint.log"
"""What the entrypoint says before the supervisor has a log."""


def start(launch: Launch, venv: Path, launch_id: str, folder: Path) -> "subprocess.Popen[bytes]":
    """Start the entrypoint in a session of its own, so that it outlives the launcher and its terminal."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ENTRYPOINT_LOG).open("wb") as log:
        return subprocess.Popen(
            _entrypoint(venv),
            env=_environment(launch, venv, launch_id, folder.parent) | mark(folder),
            cwd=working_folder(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # a copy of the boot log, without its size limit
            stderr=log,
            start_new_session=True,
        )


def run(launch: Launch, venv: Path, *words: str) -> int:
    """Run the entrypoint with these words until it ends, with its output on standard error."""
    env = _environment(launch, venv, "", state_root())
    command = [*_entrypoint(venv), *words]
    with subprocess.Popen(
        command, env=env, cwd=working_folder(), stdin=subprocess.DEVNULL, stdout=sys.stderr
    ) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:
            process.wait()  # it has had the same Ctrl-C, and is cleaning up
            raise


def attempt(launch: Launch, venv: Path, *words: str) -> tuple[int, str, str]:
    """Run the entrypoint with these words, and return its status, its output and its errors."""
    done = subprocess.run(
        [*_entrypoint(venv), *words],
        env=_environment(launch, venv, "", state_root()),
        cwd=working_folder(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    return done.returncode, done.stdout, done.stderr


def _entrypoint(venv: Path) -> list[str]:
    return [str(venv / "bin" / "python"), "-P", "-m", "sparkserve", "entrypoint"]


def _environment(launch: Launch, venv: Path, launch_id: str, state: Path) -> dict[str, str]:
    # A stored launch must not get the engine's variables from a later shell.
    later = {name for name in os.environ if name.startswith(ENGINE_PREFIXES) and name not in launch.host_env}
    return {
        **{name: value for name, value in os.environ.items() if name not in later},
        **{name: value for name, value in launch.host_env.items() if name in HOST_VARIABLES},
        **spec_environment(launch, launch.nodes[0], launch_id),
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "PYTHONPATH": str(our_packages()),
        "SPARKSERVE_STATE": str(state),
        "SPARKSERVE_HOME": str(cache_root()),
    }


def our_packages() -> Path:
    """Make a folder with only sparkserve and its mods, so that our libraries cannot shadow the lock's."""
    folder = cache_root() / "native" / hashlib.sha256(bytes(PACKAGE)).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    for package in (PACKAGE, project_root() / "mods" / "sparkserve_mods"):
        if not (link := folder / package.name).is_symlink():
            link.symlink_to(package)
    write_mods_metadata(folder)
    return folder
