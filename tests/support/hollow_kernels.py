"""Stand-ins for every compiled kernel that DeepSeek V4 launches. The Python around each one still runs."""

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch

from tests.support.hollow_gpu import DEVICE, PROPERTIES, HollowGpu

gpu = HollowGpu()
compiled = {}
"""The shared memory, in bytes, of each Triton kernel that was compiled for sm_121."""


def _kernel(name, result=lambda *_, **__: None):
    def launch(*args, **kwargs):
        gpu.launch(name)
        return result(*args, **kwargs)

    launch.default = launch.out = launch
    return launch


def _empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


class _Library(ModuleType):
    """Compiled functions. Those that are not given return nothing."""

    def __init__(self, name, **results):
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, None)
        vars(self).update({key: _kernel(f"{name}.{key}", result) for key, result in results.items()})

    def __getattr__(self, key):
        if key.startswith("__"):
            raise AttributeError(key)
        return vars(self).setdefault(key, _kernel(f"{self.__name__}.{key}"))


def before_importing_vllm():
    """vLLM looks for Triton's driver and for DeepGEMM once, and without them takes paths no Spark takes."""
    from triton.backends import backends
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    gpu.watch_operators()
    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    target = GPUTarget("cuda", 121, 32)
    driver.set_active(MagicMock(get_current_target=lambda: target, get_current_device=lambda: 0))
    sys.modules["deep_gemm"] = _Library(
        "deep_gemm",
        get_num_sms=lambda: PROPERTIES.multi_processor_count,
        get_mk_alignment_for_contiguous_layout=lambda: 128,
        transform_sf_into_required_layout=lambda mn, k, num_groups, **_: _empty(
            num_groups, mn, -(-k // 512), dtype=torch.int32
        ),
        get_paged_mqa_logits_metadata=lambda lengths, page, sms, **_: _empty(sms + 1, 2, dtype=torch.int32),
        fp8_fp4_mqa_logits=lambda q, kv, weights, *_, **__: _empty(len(weights), len(kv[0])),
        fp8_fp4_paged_mqa_logits=lambda q, kv, weights, *rest, **_: _empty(len(weights), rest[3]),
    )


def provide_compiler():
    from vllm.utils import deep_gemm

    deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
    deep_gemm._nvcc_version = lambda path: (13, 2)


def install(compile_triton):
    gpu.install()
    _replace_libraries()
    _replace_triton(compile_triton)
    _replace_flashinfer()
    _replace_experts()


def _replace_libraries():
    from vllm.model_executor.warmup.jit_warmup_cutedsl_helper import VllmCuTeDSLJitKernel
    from vllm.model_executor.warmup.jit_warmup_tilelang_helper import VllmTileLangJitKernel

    torch.ops._C = _Library(
        "_C",
        weak_ref_tensor=lambda tensor: tensor,
        cutlass_scaled_mm_supports_fp8=lambda capability: True,
        cutlass_scaled_mm_supports_block_fp8=lambda capability: True,
        fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert=lambda q, *rest: q.new_empty(
            len(q), rest[5], q.shape[2]
        ),
    )
    torch.ops._moe_C, torch.ops._C_cache_ops = _Library("_moe_C"), _Library("_C_cache_ops")
    VllmTileLangJitKernel.launch = lambda self, *_: gpu.launch(f"tilelang.{type(self).__name__}")
    VllmCuTeDSLJitKernel.compile = lambda self, key: self._compiled_cache.setdefault(
        key, _kernel(f"cutedsl.{type(self).__name__}")
    )


def _replace_triton(compile_model_kernels):
    from triton.runtime.jit import JITFunction

    real_run = JITFunction.run

    def run(function, *args, grid, warmup, **kwargs):
        name = f"triton.{function.fn.__qualname__}"
        *_, bind_arguments = function.device_caches[0]
        bind_arguments(*args, **kwargs)
        if warmup:
            return
        gpu.launch(name)
        if compile_model_kernels and function.fn.__module__.startswith("vllm.models."):
            kernel = real_run(function, *args, grid=grid, warmup=True, **kwargs)
            compiled[name] = max(kernel.metadata.shared, compiled.get(name, 0))

    JITFunction.run = run


def _replace_flashinfer():
    from flashinfer import sampling, utils
    from flashinfer.jit.core import JitSpec
    from flashinfer.mla import _core
    from flashinfer.mla._sparse_mla_sm120 import _prepared

    JitSpec.build_and_load = lambda spec: _Library(f"flashinfer.{spec.name}")
    sampling.get_seed_and_offset = lambda *_: (0, 0)
    _core.get_compute_capability = utils.get_compute_capability = torch.cuda.get_device_capability
    _prepared.functional_run = _kernel("flashinfer.sparse-mla.run")


def _replace_experts():
    """Our own launch code, with its checks of vLLM's arguments and its scratch memory."""
    from sparkserve_mods.deepseek_v4 import quantization
    from sparkserve_mods.moe.kernels import KernelLayer, Kernels
    from sparkserve_mods.moe.packing import Packed
    from sparkserve_mods.moe.program import Matrices, Program

    module = SimpleNamespace(
        resident_blocks=lambda name: PROPERTIES.multi_processor_count,
        launch=lambda name, *_, **__: gpu.launch(f"moe.{name}"),
    )
    shared = cache(lambda program, max_rows: Kernels(program, module, max_rows, DEVICE))
    quantization.prepare = lambda experts, top_k, max_rows, self_test: KernelLayer(
        shared(Program.of(experts, top_k), max_rows), Packed(Matrices(), Matrices(), {}, experts)
    )
