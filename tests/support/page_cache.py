"""How much of a file the page cache holds."""

import ctypes
import mmap
import subprocess

import pytest


def need_a_disk(folder):
    if subprocess.check_output(["stat", "-f", "-c", "%T", folder], text=True).strip() == "tmpfs":
        pytest.skip("the temporary folder is not on a disk")


def resident_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        pages = (ctypes.c_ubyte * -(-len(view) // mmap.PAGESIZE))()
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(view)), pages) == 0
        return sum(page & 1 for page in pages) / len(pages)
