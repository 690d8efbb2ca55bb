"""Compiles a program with NVRTC, which needs neither a GPU nor a host compiler, and keeps the result."""

import hashlib
import logging
import os
from pathlib import Path

from cuda.bindings import nvrtc

from sparkserve.base.files import write_atomically
from sparkserve_mods.moe.errors import KernelError
from sparkserve_mods.moe.program import SOURCES, CudaProgram

# vLLM configures only the loggers under its own name.
logger = logging.getLogger(f"vllm.{__name__}")

_DIGEST_BYTES = hashlib.sha256().digest_size


def sources_digest(*folders: Path) -> str:
    """Identifies the CUDA sources in csrc/ and `folders`, in the cache and in the benchmark's results."""
    paths = [path for folder in (SOURCES, *folders) for path in sorted(folder.glob("*.cu*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cached_cubin(program: CudaProgram, architecture: str) -> bytes:
    """The machine code for an architecture such as `sm_121`, compiled unless the cache has it intact."""
    _, major, minor = nvrtc.nvrtcVersion()
    sources = sources_digest(*program.folders())
    key = hashlib.sha256(f"{major}.{minor} {architecture} {sources} {program.source()}".encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Format 1: the SHA-256 of the cubin, then the cubin.
    path = root / "sparkserve" / "moe-kernels-1" / key.hexdigest()

    if os.access(path, os.R_OK):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
        logger.warning("%s is damaged; compiling the %s again", path, program.title)
    logger.info("Compiling the %s for %s", program.title, architecture)
    cubin = compile_cubin(program, architecture)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin, mode=0o600)
    except OSError as error:
        logger.warning(
            "The %s will be compiled at every start, as they cannot be cached: %s", program.title, error
        )
    return cubin


def compile_cubin(program: CudaProgram, architecture: str) -> bytes:
    status, unit = nvrtc.nvrtcCreateProgram(program.source().encode(), b"moe.cu", 0, [], [])
    _check(status)
    try:
        options = [f"--gpu-architecture={architecture}", "--std=c++17", "-default-device"]
        options += [f"--include-path={folder}" for folder in (*program.folders(), SOURCES)]
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), [os.fsencode(option) for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(unit)[1])
            nvrtc.nvrtcGetProgramLog(unit, log)
            details = log.rstrip(b"\0").decode(errors="replace")
            raise KernelError(f"NVRTC cannot compile the {program.title} for {architecture}:\n{details}")
        status, size = nvrtc.nvrtcGetCUBINSize(unit)
        _check(status)
        cubin = bytes(size)
        _check(*nvrtc.nvrtcGetCUBIN(unit, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _check(status: nvrtc.nvrtcResult) -> None:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise KernelError(f"NVRTC failed with {status.name}")
