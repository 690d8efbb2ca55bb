"""Linux's native asynchronous reads, described by NumPy arrays so that no Python runs per read.

A prefill chunk needs about 50,000 reads, too many for threads under one interpreter lock. Docker's default
seccomp profile allows these system calls, and since Docker 25 blocks io_uring's.
"""

import ctypes
import errno
import os
import platform
import weakref

import numpy as np
from numpy.typing import NDArray

from sparkserve_mods.engram_disk.errors import EngramDiskError

_SYSCALLS = {
    "aarch64": {"io_setup": 0, "io_destroy": 1, "io_submit": 2, "io_getevents": 4},
    "x86_64": {"io_setup": 206, "io_destroy": 207, "io_submit": 209, "io_getevents": 208},
}
# `struct iocb` and `struct io_event` of <linux/aio_abi.h>. An operation code of zero is a read.
_REQUEST = np.dtype(
    {
        "names": ["tag", "descriptor", "address", "length", "offset"],
        "formats": ["<u8", "<u4", "<u8", "<u8", "<i8"],
        "offsets": [0, 20, 24, 32, 40],
        "itemsize": 64,
    }
)
_EVENT = np.dtype({"names": ["tag", "result"], "formats": ["<u8", "<i8"], "offsets": [0, 16], "itemsize": 32})

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long


class ReadQueue:
    """Fills the rows of `buffers` with one read each, all in flight at once."""

    def __init__(self, buffers: NDArray[np.uint8]) -> None:
        if platform.machine() not in _SYSCALLS:
            raise EngramDiskError(f"it runs on {' and '.join(_SYSCALLS)}, not on {platform.machine()}")
        depth = len(buffers)
        context = ctypes.c_ulong()
        if (result := _call("io_setup", depth, ctypes.addressof(context))) < 0:
            raise EngramDiskError(
                f"the kernel refused a queue of {depth} asynchronous reads: {os.strerror(-result)}. "
                "Allow the io_setup system call, and check that fs.aio-nr is below fs.aio-max-nr."
            )
        self._context = context.value
        self._buffers = buffers
        weakref.finalize(self, _destroy, self._context, buffers)
        slots = np.arange(depth)
        self._requests = np.zeros(depth, _REQUEST)
        self._requests["tag"] = slots
        self._requests["address"] = buffers.ctypes.data + slots * buffers.strides[0]
        self._pointers = self._requests.ctypes.data + slots * _REQUEST.itemsize
        self._events = np.zeros(depth, _EVENT)

    def read(
        self, descriptors: NDArray[np.int64], offsets: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Do the reads, and return for each the bytes that it got or its negated `errno`."""
        count = len(offsets)
        requests = self._requests[:count]
        requests["descriptor"], requests["offset"], requests["length"] = descriptors, offsets, lengths
        results = np.zeros(count, np.int64)
        submitted = pending = 0
        while submitted < count:
            accepted = _call(
                "io_submit", self._context, count - submitted, self._pointers[submitted:].ctypes.data
            )
            if accepted < 0:
                results[submitted] = accepted
            else:
                pending += accepted
            submitted += max(accepted, 1)
        while pending:
            done = _call("io_getevents", self._context, pending, pending, self._events.ctypes.data, 0)
            if done < 0:
                raise EngramDiskError(f"waiting for {pending} reads failed: {os.strerror(-done)}")
            results[self._events["tag"][:done]] = self._events["result"][:done]
            pending -= done
        return results


def _call(name: str, *arguments: int) -> int:
    """A system call's result, or its negated `errno`."""
    words = [ctypes.c_long(word) for word in (_SYSCALLS[platform.machine()][name], *arguments)]
    while (result := _libc.syscall(*words)) < 0:
        if ctypes.get_errno() != errno.EINTR:
            return -ctypes.get_errno()
    return result


def _destroy(context: int, buffers: NDArray[np.uint8]) -> None:
    """Destroy the queue.

    It takes `buffers` to keep them alive until the kernel has stopped writing to them.
    """
    _call("io_destroy", context)
