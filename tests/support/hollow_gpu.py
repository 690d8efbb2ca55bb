"""Builds `hollow_cuda.cpp`, the GB10 that holds no data, and the environment that runs on it."""

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from sparkserve.base.paths import cache_root, project_root

FOLDER = cache_root() / "simulated-spark"
"""The toolkit and the compile caches. They outlive a test run, and can be deleted at any time."""
_SOURCE = Path(__file__).with_name("hollow_cuda.cpp")


def environment():
    cuda = toolkit()
    driver = _made_once(
        f"driver-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}", _build_driver, cuda
    )
    engine_tools = Path(find_spec("flashinfer").origin).parents[4] / "bin"  # ninja
    return {
        "LD_PRELOAD": str(driver / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(driver),
        "TRITON_LIBCUDA_PATH": str(driver),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # to share them, PyTorch would call the absent NVML
        "CUDA_HOME": str(cuda),
        "PATH": f"{cuda}/bin:{engine_tools}:{os.environ['PATH']}",
    }


def toolkit():
    """The CUDA release of the image's base, from NVIDIA's wheels."""
    [release] = re.findall(r"nvidia/cuda:([\d.]+)-devel", (project_root() / "Dockerfile").read_text())
    return _made_once(f"cuda-{release}", _install_toolkit, release)


def _made_once(name, make, *arguments):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):
        if not (FOLDER / name).exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                make(Path(scratch), *arguments).rename(FOLDER / name)
    return FOLDER / name


def _install_toolkit(scratch, release):
    wanted = f"cuda-toolkit[nvcc,crt,cccl,cudart,nvvm,curand]=={release}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", scratch, wanted], check=True
    )
    cuda = scratch / "nvidia" / "cu13"
    (cuda / "lib64").symlink_to("lib")
    (cuda / "lib" / "libcudart.so").symlink_to("libcudart.so.13")
    (cuda / "lib" / "stubs").mkdir()
    _link(cuda / "lib" / "stubs" / "libcuda.so", "-x", "c", os.devnull)
    return cuda


def _build_driver(scratch, cuda):
    (folder := scratch / "driver").mkdir()
    _link(folder / "libcuda.so.1", "-std=c++20", "-O1", f"-I{cuda}/include", _SOURCE)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def _link(library, *arguments):
    command = ["g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *arguments, "-o", library]
    subprocess.run(command, check=True)
