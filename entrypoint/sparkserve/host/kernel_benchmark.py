"""Run `benchmarks/moe` in the container or the venv that serves a launch."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

from sparkserve.base.entries import redact, secrets_of
from sparkserve.base.paths import project_root
from sparkserve.host import compose
from sparkserve.host.native import our_packages
from sparkserve.image import docker
from sparkserve.plan.container_options import ContainerOptions, Volume
from sparkserve.plan.launch import Launch

NEEDED_BYTES = 24 * 2**30
"""The benchmark's own 20 GiB, and room for the host: a GB10 that runs out of memory freezes."""
_OPTIONS = ("--no-peers", "--json")
_MOUNT = "/benchmark"


def run_kernel_benchmark(launch: Launch, runtime: str | Path) -> tuple[int, str, str]:
    """Return its status, its output and its errors, the last fit to be posted."""
    folder = project_root() / "benchmarks" / "moe"
    if isinstance(runtime, Path):
        status, output, errors = _natively(folder, runtime)
    else:
        status, output, errors = _in_container(folder, launch, runtime)
    return status, output, redact(errors, secrets_of(launch.nodes[0].env)).replace(f"{Path.home()}/", "~/")


def _natively(folder: Path, venv: Path) -> tuple[int, str, str]:
    done = subprocess.run(
        [venv / "bin/python", "-B", folder, *_OPTIONS],
        env=os.environ | {"PYTHONPATH": str(our_packages())},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    return done.returncode, done.stdout, done.stderr


def _in_container(folder: Path, launch: Launch, image: str) -> tuple[int, str, str]:
    mounted = replace(launch, container=ContainerOptions((Volume(str(folder), _MOUNT, read_only=True),)))
    site = replace(compose.Site.local(launch.host_env), service={"entrypoint": ["python"]})
    try:
        return compose.attempt(mounted, launch.nodes[0], image, site, _MOUNT, *_OPTIONS)
    except KeyboardInterrupt:
        # Its container would go on holding the memory that a paused server needs back.
        project = f"--filter=label=com.docker.compose.project={compose.project_name(launch.name, site.state)}"
        ids = docker.run("ps", "--quiet", project, "--filter=label=com.docker.compose.oneoff=True").split()
        if ids:
            docker.attempt("kill", *ids)
        raise
