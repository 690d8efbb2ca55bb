"""Builds a libcuda from a few lines of C, so that the real loading and the real search path are tested."""

import subprocess

GIB = 1 << 30
_SOURCE = """
#include <stdio.h>
int cuInit(int flags) { return INIT; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) { *value = !TOTAL; return name != 18; }
int cuDeviceTotalMem_v2(size_t *total, int device) { *total = TOTAL; return 0; }
static void *current;
static size_t free_bytes(void) {
    size_t bytes = TOTAL;
    FILE *file = fopen(FREE_FILE, "r");
    if (file && fscanf(file, "%zu", &bytes) != 1) bytes = 0;
    return bytes;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &current; return free_bytes() ? 0 : 2; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuMemGetInfo_v2(size_t *left, size_t *total) {
    *left = free_bytes(), *total = TOTAL;
    return current == &current ? 0 : 201;
}
"""


def libcuda(folder, version=13020, init=0, own_gib=0):
    """Without `own_gib` the GPU shares the host's memory. Returns the environment that finds the library."""
    folder.mkdir()
    values = {
        "INIT": init,
        "VERSION": version,
        "TOTAL": f"{own_gib * GIB}UL",
        "FREE_FILE": f'"{folder}/free"',
    }
    command = ["gcc", "-shared", "-fPIC", *(f"-D{name}={value}" for name, value in values.items())]
    subprocess.run(
        [*command, "-x", "c", "-", "-o", folder / "libcuda.so.1"], input=_SOURCE.encode(), check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}


def set_free(folder, gib):
    """How much of the GPU's own memory is free from now on."""
    (folder / "draft").write_text(str(round(gib * GIB)))
    (folder / "draft").rename(folder / "free")
