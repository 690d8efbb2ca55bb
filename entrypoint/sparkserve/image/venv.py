"""The environment of native mode: the lock's wheels in a venv on the host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from sparkserve.base.console import say
from sparkserve.base.files import exclusive, require_space
from sparkserve.base.findings import refuse
from sparkserve.base.paths import cache_root, project_root
from sparkserve.image.fingerprint import lock_digest
from sparkserve.image.finish import BUILD_INFO_FILE, write_build_info
from sparkserve.lock.targets import Target, running_target, target_for

_SERVER_MODULES = "vllm.entrypoints.cli.serve, vllm.v1.engine.core, vllm.v1.worker.cpu_worker"
_PYTHON_FIX = "Install Python 3.12 or 3.11 with its headers (`uv python install 3.12` does), or use Docker."


def _choose_python() -> tuple[str, Target]:
    """This interpreter if the lock covers it, else one that uv finds or fetches."""
    target = running_target()
    if target.python in ("3.11", "3.12"):
        return sys.executable, target_for(target.machine, target.python)
    return ">=3.11,<3.13", target_for(target.machine, "3.12")


def _install(venv: Path, python: str, machine: str, lock_file: Path) -> bool:
    """Install the lock's wheels, and return whether vLLM is among them."""
    from sparkserve.lock.indexes import PipSettings, Sources, pip_settings
    from sparkserve.lock.lockfile import load_lock
    from sparkserve.lock.uv import run_uv
    from sparkserve.lock.wheelhouse import default_wheelhouse, fetch

    lock, settings, house = load_lock(lock_file), pip_settings(), default_wheelhouse()
    task = f"make the environment {venv}"
    run_uv(
        ["venv", "--no-project", f"--python={python}", str(venv)],
        settings,
        code="venv",
        task=task,
        fix=_PYTHON_FIX,
    )
    version = next((venv / "lib").glob("python3*")).name.removeprefix("python")
    wheels = fetch(lock, target_for(machine, version), house, Sources(settings)).wheels
    require_space(venv, int(2.4 * sum(wheel.stat().st_size for wheel in wheels)), "installing the wheels")

    say(f"Installing {len(wheels)} wheels into {venv}...")
    # A cache inside the venv is on its disk, so files are linked instead of copied.
    scratch = venv / ".unpacked"
    install = [
        "pip",
        "install",
        f"--python={venv / 'bin' / 'python'}",
        f"--cache-dir={scratch}",
        "--link-mode=hardlink",
    ]
    install += ["--no-index", "--offline", "--no-deps", *map(str, wheels)]
    run_uv(
        install, PipSettings(), code="venv", task=task, fix="Check the free disk space, then run it again."
    )
    shutil.rmtree(scratch)
    return any(pin.name == "vllm" for pin in lock.pins)


def _import_server(venv: Path) -> None:
    """Import vLLM's server once.

    Importing compiles just the modules that a start needs, and proves that they load on this host.
    """
    say("Compiling vLLM's modules...")
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(
        [venv / "bin" / "python", "-c", f"import {_SERVER_MODULES}"],
        env=environ | {"VLLM_TARGET_DEVICE": "cpu"},
        cwd=venv,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        message = f"vLLM is installed but cannot be imported on this host:\n{done.stderr.strip()[-1500:]}"
        raise refuse("venv", message, "Install the system library that is named above, or use Docker.")


def ensure_engine_venv(lock: Path | None = None) -> Path:
    """Make the venv if need be, and return its folder.

    Its build info is written last, so an interrupted one is made again.
    """
    lock = lock or project_root() / "wheels.lock"
    python, target = _choose_python()
    name = f"{lock_digest(lock)[:12]}-{target}"
    venv = cache_root() / "venvs" / name

    def ready() -> bool:
        return (venv / BUILD_INFO_FILE).exists() and (venv / "bin" / "python").exists()

    if ready():
        return venv
    with exclusive(venv.parent / f"{name}.lock", "installing the wheels"):
        if not ready():
            if venv.exists():
                shutil.rmtree(venv)
            if _install(venv, python, target.machine, lock):
                _import_server(venv)
            write_build_info(venv, f"native-{name}", f"native-{name}")
    return venv
