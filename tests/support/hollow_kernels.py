"""Notes each kernel that a simulated start asks a compiler for, and can spare the start the compiling.

With the compilers on, only the launch of a CuTe DSL kernel is replaced here. With them off, each one stops
at a different point, which docs/simulated-start.md lists.
"""

import ctypes
import os
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

asked = defaultdict(set)
"""The variants that each library was asked to compile."""
_skipped = {"launched": Counter(), "captured": Counter()}
_KERNEL_STAND_INS = Path(__file__).with_name("hollow_sparse_mla.cu")
_UNCOMPILED = SimpleNamespace(_init_handles=lambda: None, n_regs=0, metadata=SimpleNamespace(shared=0))
"""A Triton kernel, as far as vLLM's sampler looks at one to size its grid."""
_CALLERS = {
    "deep_gemm": "deep_gemm",
    "flashinfer": "flashinfer",
    "tilelang": "tilelang",
    "triton": "triton",
    "cuda/bindings": "moe",
    "torch/lib/": "torch",
    "vllm/": "vllm",
}


def install(compilers):
    for watch in (_triton, _tilelang, _cutedsl, _flashinfer):
        watch(compilers)
    if not compilers:
        _spare_deep_gemm()
        _spare_inductor()


def launches():
    """How often each kernel was launched, and how often into a CUDA graph, by `library.kernel`."""
    read = ctypes.CDLL("libcuda.so.1").hollowLaunches
    read.restype = ctypes.c_char_p
    launched, captured = _skipped["launched"].copy(), _skipped["captured"].copy()
    for number, line in enumerate(read().decode().splitlines()):
        caller, kernel, in_all, in_graphs = line.split("\t")
        library = next((name for part, name in _CALLERS.items() if part in caller), caller)
        if library == "deep_gemm":  # Each is loaded once, and has no name.
            asked[library].add(f"variant {number}")
        launched[f"{library}.{kernel}"] += int(in_all)
        captured[f"{library}.{kernel}"] += int(in_graphs)
    return launched, +captured


def _skip(name):
    def launch(*_, **__):
        _skipped["launched"][name] += 1
        _skipped["captured"][name] += torch.cuda.is_current_stream_capturing()

    return launch


def _triton(compilers):
    from triton.runtime.jit import JITFunction, compute_cache_key

    real_run = JITFunction.run

    def run(function, *args, grid, warmup, **kwargs):
        name = function.fn.__qualname__
        _, keys, _, _, bind = function.device_caches[0]
        bound, specialization, options = bind(*args, **kwargs)
        asked["triton"].add(f"{name} {compute_cache_key(keys, specialization, options)}")
        if compilers:
            return real_run(function, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            x, y, z = (*(grid(bound) if callable(grid) else grid), 1, 1)[:3]
            assert x < 1 << 31 and max(y, z) < 1 << 16, f"a grid of {x} x {y} x {z} for {name}"
            _skip(f"triton.{name}")()
        return _UNCOMPILED

    JITFunction.run = run


def _tilelang(compilers):
    from tilelang.jit import JITImpl

    real_compile = JITImpl.compile

    def compile_kernel(kernel, *args, **kwargs):
        program = kernel.get_tir(*args, **kwargs)
        name = program.attrs["global_symbol"]
        asked["tilelang"].add(f"{name} {hash(program.script())}")
        return real_compile(kernel, *args, **kwargs) if compilers else _skip(f"tilelang.{name}")

    JITImpl.compile = compile_kernel
    JITImpl.par_compile = lambda kernel, variants, **_: [kernel.compile(**variant) for variant in variants]


def _cutedsl(compilers):
    from cutlass import cute

    real_compile = type(cute.compile).__call__

    def compile_kernel(compiler, entry, *args, **kwargs):
        name = getattr(entry, "__qualname__", type(entry).__qualname__)
        asked["cutedsl"].add(f"{name} {len(asked['cutedsl'])}")  # Its callers keep what it returns.
        if not compilers:
            return _skip(f"cutedsl.{name}")
        kernel = real_compile(compiler, entry, *args, **kwargs)

        def launch(*arguments, **options):
            try:
                kernel(*arguments, **options)
            except RuntimeError as problem:
                # Its own copy of CUDA's runtime cannot be replaced, and fails when it loads the code.
                if "cudaErrorNotSupported" not in str(problem):
                    raise
            _skip(f"cutedsl.{name}")()

        return launch

    type(cute.compile).__call__ = compile_kernel


class _UnbuiltModule(SimpleNamespace):
    def __getattr__(self, function):
        if function.startswith("__"):
            raise AttributeError(function)
        if function.endswith("tactic_num"):  # how many kernels the autotuner may choose among
            return lambda: 1
        if function.endswith("get_algos"):  # how many more cuBLAS offers
            return lambda *_: 0
        if function == "plan":
            return lambda *_: []
        return _skip(f"flashinfer.{self.module}.{function}")


class _SparseMlaHostCode:
    """The module's own plans and checks. The whole of it is built only if another function is wanted."""

    def __init__(self, spec, load):
        sources = [path for path in spec.sources if path.stem in ("attention_resolve", "attention_binding")]
        host_code = replace(
            spec,
            name="sparse_mla_host_code",
            sources=[*sources, _KERNEL_STAND_INS],
            extra_include_dirs=[sources[0].parents[1]],
        )
        self._host_code, self._whole = load(host_code), cache(lambda: load(spec))

    def __getattr__(self, function):
        return getattr(self._host_code, function, None) or getattr(self._whole(), function)


def _flashinfer(compilers):
    from flashinfer.gemm import gemm_base
    from flashinfer.jit.core import JitSpec

    gemm_base.CUDNN_AVAILABLE = False  # It is closed and needs a real driver, so the autotuner goes without.
    real_load = JitSpec.build_and_load

    def load(spec):
        asked["flashinfer"].add(spec.name)
        if compilers:
            return real_load(spec)
        if spec.toolchain == "cute_dsl":
            return _skip(f"cutedsl.{spec.module_name}")
        if spec.name == "sparse_mla_sm120":
            return _SparseMlaHostCode(spec, real_load)
        return _UnbuiltModule(module=spec.name)

    JitSpec.build_and_load = load


def _spare_inductor():
    """It still traces the model and writes its kernels."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    CachingAutotuner.precompile = lambda *_, **__: None
    CachingAutotuner.run = _skip("triton.inductor")


def _spare_deep_gemm():
    """Its checks, heuristics and code generator run. The compiler that it starts writes a placeholder."""
    script = Path(os.environ["DG_JIT_CACHE_DIR"], "nvcc")
    script.write_text(
        '#!/bin/sh\n[ "$1" != --version ] || exec nvcc --version\n'
        'while [ "$1" != --output-file ]; do shift; done\necho "not compiled" >"$2"\n'
    )
    script.chmod(0o755)
    os.environ["DG_JIT_NVCC_COMPILER"] = str(script)
