# Import what a Spark needs. A build has no driver, so the toolkit's stub stands in for it.
set -eu
scratch=$(mktemp -d)
ln -s "$CUDA_HOME/lib64/stubs/libcuda.so" "$scratch/libcuda.so.1"

HOME=$scratch TMPDIR=$scratch LD_LIBRARY_PATH=$scratch${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    CUTE_DSL_ARCH=sm_121a FLASHINFER_CUDA_ARCH_LIST=12.1a /opt/venv/bin/python -B - <<'PYTHON'
import ctypes
from importlib import import_module

for library in ("libibverbs.so.1", "librdmacm.so.1", "libnuma.so.1"):
    ctypes.CDLL(library)
for module in ("torch", "triton", "cutlass.cute", "flashinfer", "vllm", "vllm._C_stable_libtorch"):
    import_module(module)
    print("imported", module, flush=True)
PYTHON
rm -rf "$scratch"
