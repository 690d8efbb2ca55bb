"""Get a CUDA driver API new enough for vLLM, whose FlashAttention and Marlin kernels are 13.2 PTX."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.plan.findings import Finding, error

NEEDED_API = 13020
COMPAT_FOLDER = Path("/usr/local/cuda/compat")

_TIMEOUT_S = 60
_NO_DEVICE = 100

# A process can load only one libcuda, so each question gets its own.
_ASK_VERSION = """
import ctypes, sys
cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
status = cuda.cuInit(0) if sys.argv[1] == "init" else 0
print(status or cuda.cuDriverGetVersion(ctypes.byref(version)), version.value)
"""


@dataclass(frozen=True)
class Driver:
    env: Mapping[str, str] = field(default_factory=dict)
    """To add to vLLM's environment."""
    findings: tuple[Finding, ...] = ()
    summary: str = ""
    """A line for the log."""


class _Unusable(Exception):
    pass


def _release(api: int) -> str:
    return f"{api // 1000}.{api % 1000 // 10}"


def _api_version(environ: Mapping[str, str], initialise: bool) -> int:
    command = [sys.executable, "-I", "-S", "-c", _ASK_VERSION, "init" if initialise else "ask"]
    try:
        done = subprocess.run(command, env=dict(environ), capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise _Unusable(f"the driver did not answer in {_TIMEOUT_S} s") from None
    if done.returncode:
        raise _Unusable(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    status, version = map(int, done.stdout.split()[-2:])
    if status:
        raise _Unusable("it sees no GPU" if status == _NO_DEVICE else f"CUDA error {status}")
    return version


def _too_old(host: int, cause: str) -> Driver:
    message = f"the driver offers CUDA {_release(host)}, vLLM needs {_release(NEEDED_API)}, and {cause}"
    fix = "Update the host's NVIDIA driver to 595 or newer, or use the image with its default CUDA 13.2 base."
    return Driver(findings=(error("driver-too-old", message, fix),))


def check_driver(environ: Mapping[str, str], compat: Path = COMPAT_FOLDER) -> Driver:
    """Forward compatibility is only for an older driver: over a newer one it fails with CUDA error 803."""
    try:
        host = _api_version(environ, initialise=False)
    except _Unusable as problem:
        fix = (
            "Check `nvidia-smi` and the NVIDIA Container Toolkit on the host. The recipe `demo` needs no GPU."
        )
        return Driver(findings=(error("no-gpu-driver", f"no NVIDIA driver can be loaded: {problem}", fix),))
    if host >= NEEDED_API:
        return Driver(summary=f"CUDA driver API {_release(host)}")
    if not (compat / "libcuda.so.1").exists():
        return _too_old(host, f"{compat} has no forward-compatibility libraries")

    env = {"LD_LIBRARY_PATH": ":".join(filter(None, [str(compat), environ.get("LD_LIBRARY_PATH")]))}
    try:
        forward = _api_version({**environ, **env}, initialise=True)
    except _Unusable as problem:
        return _too_old(host, f"the libraries in {compat} do not work over it: {problem}")
    if forward < NEEDED_API:
        return _too_old(host, f"the libraries in {compat} reach only {_release(forward)}")
    summary = f"CUDA driver API {_release(forward)} by forward compatibility (the host has {_release(host)})"
    return Driver(env, summary=summary)
