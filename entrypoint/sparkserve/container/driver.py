"""Asks the CUDA driver for its version and the GPU's memory, and turns on forward compatibility if needed."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.findings import Finding, error, refuse, warning

NEEDED_API = 13020
"""vLLM's FlashAttention and Marlin kernels reach sm_121 only as PTX of this version."""
OLDEST_API = 13000
"""The locked libraries are built for CUDA 13."""
COMPAT_FOLDER = Path("/usr/local/cuda/compat")

_TIMEOUT_S = 60
_NO_DEVICE = 100
_UPDATE = "Update the host's NVIDIA driver to 595 or newer, or use the image with its default CUDA 13.2 base."
_CHECK_HOST = (
    "Check `nvidia-smi` and the NVIDIA Container Toolkit on the host. The recipe `demo` needs no GPU."
)

# A process can load only one libcuda, so each question gets its own. Each prints a status, then its answer.
_ASK_VERSION = """
import ctypes
cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
status = cuda.cuDriverGetVersion(ctypes.byref(version))
address = ctypes.cast(cuda.cuInit, ctypes.c_void_p).value
for line in open("/proc/self/maps"):
    start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
    if start <= address < end:
        print(status, version.value, cuda.cuInit(0), line.split(maxsplit=5)[5].strip())
"""
_ASK_MEMORY = """
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p
INTEGRATED, OUT_OF_MEMORY = 18, 2
cuda, device, shared = CDLL("libcuda.so.1"), c_int(), c_int()
context, free, total = c_void_p(), c_size_t(), c_size_t()
status = (
    cuda.cuInit(0)
    or cuda.cuDeviceGet(byref(device), 0)
    or cuda.cuDeviceGetAttribute(byref(shared), INTEGRATED, device)
)
if not status and not shared.value:
    status = cuda.cuDevicePrimaryCtxRetain(byref(context), device)
    if status == OUT_OF_MEMORY:  # not even a context fits
        status = cuda.cuDeviceTotalMem_v2(byref(total), device)
    else:
        status = status or cuda.cuCtxSetCurrent(context) or cuda.cuMemGetInfo_v2(byref(free), byref(total))
print(status, shared.value, free.value, total.value)
"""


@dataclass(frozen=True)
class Driver:
    env: Mapping[str, str] = field(default_factory=dict)
    """To add to vLLM's environment."""
    findings: tuple[Finding, ...] = ()
    summary: str = ""
    """A line for the log."""


@dataclass(frozen=True)
class _Library:
    api: int
    init_status: int
    path: str

    def __str__(self) -> str:
        return f"CUDA driver API {_release(self.api)}, from {self.path}"


class _Unusable(Exception):
    pass


def _release(api: int) -> str:
    return f"{api // 1000}.{api % 1000 // 10}"


def _require(status: int) -> None:
    if status:
        raise _Unusable("it sees no GPU" if status == _NO_DEVICE else f"CUDA error {status}")


def _ask(question: str, environ: Mapping[str, str]) -> list[str]:
    command = [sys.executable, "-I", "-S", "-c", question]
    try:
        done = subprocess.run(command, env=dict(environ), capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise _Unusable(f"the driver did not answer in {_TIMEOUT_S} s") from None
    if done.returncode:
        raise _Unusable(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    status, *answer = done.stdout.splitlines()[-1].split(maxsplit=3)
    _require(int(status))
    return answer


def _library(environ: Mapping[str, str]) -> _Library:
    api, init_status, path = _ask(_ASK_VERSION, environ)
    return _Library(int(api), int(init_status), path)


def _forward(environ: Mapping[str, str], compat: Path, host: _Library) -> Driver:
    """Try forward compatibility. Raises `_Unusable` with the reason why it does not help."""
    if not (compat / "libcuda.so.1").exists():
        raise _Unusable(f"{compat} has no forward-compatibility libraries")
    env = {"LD_LIBRARY_PATH": ":".join(filter(None, [str(compat), environ.get("LD_LIBRARY_PATH")]))}
    try:
        library = _library({**environ, **env})
        _require(library.init_status)
    except _Unusable as problem:
        raise _Unusable(f"the libraries in {compat} do not work over it: {problem}") from None
    if library.api < NEEDED_API:
        raise _Unusable(f"the libraries in {compat} reach only {_release(library.api)}")
    return Driver(env, summary=f"{library}, by forward compatibility (the host has {_release(host.api)})")


def check_driver(
    environ: Mapping[str, str], compat: Path = COMPAT_FOLDER, *, needs_ptx: bool = True
) -> Driver:
    """Chooses the libcuda for vLLM, and proves that it initialises.

    Forward compatibility is only for an older driver: over a newer one it fails with CUDA error 803.
    """
    try:
        host = _library(environ)
    except _Unusable as problem:
        message = f"no NVIDIA driver can be loaded: {problem}"
        return Driver(findings=(error("no-gpu-driver", message, _CHECK_HOST),))
    findings: tuple[Finding, ...] = ()
    if host.api < NEEDED_API:
        try:
            return _forward(environ, compat, host)
        except _Unusable as cause:
            offer, needed = f"the driver offers CUDA {_release(host.api)}", NEEDED_API
            if not needs_ptx:
                needed = OLDEST_API
            if host.api < needed:
                message = f"{offer}, vLLM needs {_release(needed)}, and {cause}"
                return Driver(findings=(error("driver-too-old", message, _UPDATE),))
            message = f"{offer}, and {cause}. Going on, as this recipe is not known to need a PTX kernel"
            fix = f"Nothing, unless vLLM stops on an unsupported PTX version. {_UPDATE}"
            findings = (warning("driver-old", message, fix),)
    try:
        _require(host.init_status)
    except _Unusable as problem:
        return Driver(findings=(error("no-gpu-driver", f"{host.path} cannot start: {problem}", _CHECK_HOST),))
    return Driver(findings=findings, summary=str(host))


def own_gpu_memory(environ: Mapping[str, str]) -> tuple[int, int] | None:
    """The free and the total bytes of the first GPU, or None if it shares the host's memory."""
    try:
        shared, free, total = map(int, _ask(_ASK_MEMORY, environ))
    except _Unusable as problem:
        raise refuse("no-gpu-driver", f"the GPU's memory cannot be read: {problem}", _CHECK_HOST) from None
    return None if shared else (free, total)
