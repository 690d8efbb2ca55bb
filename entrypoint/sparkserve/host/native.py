"""Native mode: the same entrypoint, in a venv installed from the same lock."""

import hashlib
import os
import subprocess
from pathlib import Path

from sparkserve.container.order import order_environment
from sparkserve.image.finish import write_mods_metadata
from sparkserve.plan.environment import HOST_VARIABLES
from sparkserve.plan.launch import Launch
from sparkserve.plan.paths import PACKAGE, cache_root, project_root, working_folder

ENTRYPOINT_LOG = "entrypoint.log"
"""What the entrypoint says before the supervisor has a log."""


def start(launch: Launch, venv: Path, launch_id: str, folder: Path) -> "subprocess.Popen[bytes]":
    """The server gets a session of its own, so it outlives the launcher and its terminal."""
    env = {
        **os.environ,
        **{name: value for name, value in launch.host_env.items() if name in HOST_VARIABLES},
        **order_environment(launch, launch.nodes[0], launch_id),
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "PYTHONPATH": str(_our_packages()),
        "SPARKSERVE_STATE": str(folder.parent),
        "SPARKSERVE_HOME": str(cache_root()),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ENTRYPOINT_LOG).open("wb") as log:
        return subprocess.Popen(
            [venv / "bin" / "python", "-P", "-m", "sparkserve", "entrypoint"],
            env=env,
            cwd=working_folder(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # a copy of the boot log, without its size limit
            stderr=log,
            start_new_session=True,
        )


def _our_packages() -> Path:
    """Only sparkserve and its mods, so that the launcher's libraries cannot shadow the lock's."""
    folder = cache_root() / "native" / hashlib.sha256(bytes(PACKAGE)).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    for package in (PACKAGE, project_root() / "mods" / "sparkserve_mods"):
        if not (link := folder / package.name).is_symlink():
            link.symlink_to(package)
    write_mods_metadata(folder)
    return folder
