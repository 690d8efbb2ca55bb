"""A CUDA toolkit for machines that cannot pull NVIDIA's image. It compiles and links; it runs nothing."""

import shutil
import subprocess
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path

from sparkserve.base.paths import project_root
from sparkserve.lock.indexes import sources_for
from sparkserve.lock.lockfile import load_lock
from sparkserve.lock.targets import running_target
from sparkserve.lock.wheelhouse import default_wheelhouse, fetch

_TOOLKIT = ("cuda-nvcc", "cuda-crt", "cuda-cccl", "cuda-runtime", "nvvm", "curand")
_STUB_LIBRARY = 34
"""What NVIDIA's own stub returns."""


def _wheels(*names):
    lock = load_lock(project_root() / "wheels.lock")
    some = replace(lock, pins=tuple(pin for pin in lock.pins if pin.name in names))
    return fetch(some, running_target(), default_wheelhouse(), sources_for(lock.path)).wheels


def stand_in_cuda(cuda):
    """The lock's own nvcc, and a libcuda with the symbols that vLLM needs, which do nothing."""
    with tempfile.TemporaryDirectory(dir=cuda.parent) as scratch:
        for wheel in _wheels(*(f"nvidia-{part}" for part in _TOOLKIT)):
            shutil.unpack_archive(wheel, scratch, "zip")
        Path(scratch, "nvidia", "cu13").rename(cuda)
        with zipfile.ZipFile(*_wheels("vllm")) as archive:
            extension = archive.extract("vllm/_C_stable_libtorch.abi3.so", scratch)
        needed = subprocess.check_output(["nm", "-D", "--undefined-only", "-j", extension], text=True).split()
    driver = [name for name in needed if name[:2] == "cu" and name[2].isupper()]
    source = "".join(f"int {name}(void) {{ return {_STUB_LIBRARY}; }}\n" for name in driver)
    (cuda / "lib").rename(cuda / "lib64")
    (cuda / "lib64" / "libcudart.so").symlink_to("libcudart.so.13")
    for library in (cuda / "lib64" / "stubs" / "libcuda.so", cuda / "compat" / "libcuda.so.1"):
        library.parent.mkdir()
        compile_it = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
        subprocess.run(compile_it, input=source, text=True, check=True)
    subprocess.run(["chmod", "-R", "a+rx", cuda], check=True)
    return cuda
