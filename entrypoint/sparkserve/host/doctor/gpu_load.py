"""Keeps GPU 0 busy for a few seconds and prints `sample: MHZ, WATTS, PERCENT BUSY` lines meanwhile.

It is sent to the host as text, so it needs nothing but Python and the driver: no toolkit, no torch.
"""

import ctypes
import subprocess
import sys
import time

# Old enough for every driver that runs CUDA 13. The result is stored so that the loop is not optimised away.
PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 result, .param .u32 rounds)
{
    .reg .pred %again;
    .reg .u32 %left, %thread;
    .reg .u64 %address;
    .reg .f32 %value;
    ld.param.u64 %address, [result];
    ld.param.u32 %left, [rounds];
    mov.u32 %thread, %tid.x;
    cvt.rn.f32.u32 %value, %thread;
next:
    fma.rn.f32 %value, %value, 0f3F7FFF00, 0f3F800000;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %again, %left, 0;
    @%again bra next;
    cvta.to.global.u64 %address, %address;
    st.global.f32 [%address], %value;
    ret;
}
"""
_BLOCKS, _THREADS, _ROUNDS = 1024, 256, 200_000
_QUERY = [
    "nvidia-smi",
    "-i",
    "0",
    "--query-gpu=clocks.sm,power.draw,utilization.gpu",
    "--format=csv,noheader,nounits",
]


class _Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def __call__(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise OSError(f"{function} returned CUDA error {status}")


def main(seconds: float) -> None:
    cuda = _Driver()
    device, result, rounds = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_uint32(_ROUNDS)
    context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", ctypes.byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuModuleLoadData", ctypes.byref(module), PTX)
    cuda("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    cuda("cuMemAlloc_v2", ctypes.byref(result), ctypes.c_size_t(4))
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(result), ctypes.addressof(rounds))

    def spin() -> None:
        cuda("cuLaunchKernel", kernel, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, None, arguments, None)
        cuda("cuCtxSynchronize")

    for _ in range(4):
        pause_ends = time.monotonic() + seconds / 4
        while time.monotonic() < pause_ends:
            spin()
        with subprocess.Popen(_QUERY, stdout=subprocess.PIPE, text=True) as query:
            while query.poll() is None:
                spin()
            print("sample:", query.communicate()[0].strip(), flush=True)


if __name__ == "__main__":
    try:
        main(float(sys.argv[1]))
    except OSError as problem:
        print("failed:", problem)
