"""Runs a `CudaProgram`'s source on the CPU, for machines without a GPU. Only `ptx.cuh` is replaced."""

import ctypes
import shutil
import subprocess
from pathlib import Path

from sparkserve_mods.moe.program import SOURCES


class EmulatedModule:
    """A `kernels.Module` whose addresses are those of CPU tensors."""

    def __init__(self, program, folder):
        for sources in (SOURCES, *program.folders()):
            shutil.copytree(sources, folder, dirs_exist_ok=True)
        shutil.copy(Path(__file__).with_name("ptx.cuh"), folder)
        (folder / "unit.cpp").write_text(program.source())
        flags = [
            "-std=c++20",
            "-O1",
            "-march=native",
            "-fno-strict-aliasing",
            "-fno-gnu-unique",
            "-U_FORTIFY_SOURCE",  # it forbids jumps between stacks
            "-fvisibility-inlines-hidden",
            "-shared",
            "-fPIC",
        ]
        subprocess.run(["g++", *flags, "unit.cpp", "-o", "unit.so"], cwd=folder, check=True)
        self._library = ctypes.CDLL(str(folder / "unit.so"))
        self._shared_bytes = program.dynamic_shared_bytes()
        self.reset()

    def reset(self):
        self.blocks = 3
        self.launched = {}
        """Each kernel's last grid."""
        self.skipped = set()
        """Kernels that do nothing, as on a GPU where they are broken."""

    def resident_blocks(self, name):
        return self.blocks

    def launch(self, name, grid, threads, argument, *, early=False):
        self.launched[name] = grid
        if name in self.skipped:
            return
        kernel, size = getattr(self._library, name), self._shared_bytes[name]
        status = self._library.launch(
            kernel, *grid, threads, size, ctypes.byref(argument), ctypes.sizeof(argument)
        )
        assert status == 0, f"{name} wrote past its {size} bytes of shared memory"
