"""Keep every compile cache in one persistent folder, and notice kernels that arrive from outside the lock."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from sparkserve.base.console import Say
from sparkserve.base.findings import refuse

_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR": "flashinfer-autotune",
    "SGLANG_CACHE_DIR": "sglang",
    "DG_JIT_CACHE_DIR": "deep-gemm",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "FLASHINFER_CUBIN_DIR": "flashinfer-downloads",
    "KERNELS_CACHE": "hub-kernels",
    "CUTE_DSL_CACHE_DIR": "cute-dsl",
    "TILELANG_CACHE_DIR": "tilelang",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "B12X_COMPILE_CACHE_DIR": "b12x",
    "HUMMING_CACHE_DIR": "humming",
    "NUMBA_CACHE_DIR": "numba",
    "CUDA_CACHE_PATH": "driver",
    # In HF_HOME these two may be root's, if a root container has used it.
    "HF_MODULES_CACHE": "hf-modules",
    "HF_XET_CACHE": "hf-xet",
}
_DOWNLOADS = ("FLASHINFER_CUBIN_DIR", "KERNELS_CACHE")

# The driver's largest cache, so that it keeps the PTX that it compiled for FlashAttention and Marlin.
_LIMITS = {"CUDA_CACHE_MAXSIZE": str(2**32)}


def cache_variables(folder: Path, cache_key: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to add, with their folders made. One that the user has set is left alone."""
    paths = {name: folder / cache_key / leaf for name, leaf in _FOLDERS.items() if name not in environ}
    try:
        for path in paths.values():
            path.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        fix = f"Make {folder} writable for this user, and check the free space."
        raise refuse("cache-unwritable", f"cannot make the compile caches: {problem}", fix) from None
    limits = {name: value for name, value in _LIMITS.items() if name not in environ}
    return {name: str(path) for name, path in paths.items()} | limits


def downloaded_kernels(environ: Mapping[str, str]) -> set[Path]:
    """Files that FlashInfer or the `kernels` package fetched at run time. The lock covers none of them."""
    folders = [Path(environ[name]) for name in _DOWNLOADS if name in environ]
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path for path in files if path.suffix not in (".lock", ".tmp", ".incomplete")}


def watch_downloads(environ: Mapping[str, str], log: Say, every_s: float = 15) -> Callable[[], None]:
    """Log each such file as it appears, until the returned function is called."""
    seen = downloaded_kernels(environ)
    if seen:
        folders = " and ".join(environ[name] for name in _DOWNLOADS if name in environ)
        log(f"{len(seen)} kernel files from outside the lock, downloaded earlier, are in {folders}")
    stopped = threading.Event()

    def watch() -> None:
        last_look = False
        while not last_look:
            last_look = stopped.wait(every_s)
            for path in sorted(downloaded_kernels(environ) - seen):
                seen.add(path)
                log(f"kernel downloaded at run time, outside the lock: {path}")

    thread = threading.Thread(target=watch, name="kernel-downloads", daemon=True)
    thread.start()

    def stop() -> None:
        stopped.set()
        thread.join()

    return stop
