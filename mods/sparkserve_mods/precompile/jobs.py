"""The compilations that a model needs, as jobs that leave their results in the compilers' caches.

CuTe DSL is left to the engine: vLLM keeps its kernels in memory only.
"""

import random
from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.model_executor.warmup.jit_warmup import VllmJitKernel
from vllm.model_executor.warmup.jit_warmup_cutedsl_helper import VllmCuTeDSLJitKernel
from vllm.model_executor.warmup.jit_warmup_triton_helper import VllmTritonJitKernel
from vllm.utils.deep_gemm import is_deep_gemm_supported

from sparkserve_mods.deepseek_v4.quantization import PackedExpertsMethod
from sparkserve_mods.lean.methods import BackToFp8, PackedCopy
from sparkserve_mods.lean.program import DenseProgram
from sparkserve_mods.moe.compiler import cached_cubin
from sparkserve_mods.moe.program import CudaProgram, Program
from sparkserve_mods.precompile.skeleton import Skeleton

Job = Callable[[], object]

_ROWS_IN_A_JOB = 64


def list_jobs(skeleton: Skeleton, device: torch.device) -> list[Job]:
    """The same list in every process, with the slowest jobs first."""
    announced = _announced_kernels(skeleton)
    quick = [partial(kernel.compile, key) for kernel, key in announced if _is_triton(kernel)]
    slow = [partial(kernel.compile, key) for kernel, key in announced if not _is_triton(kernel)]
    own = _own_kernels(skeleton, device)
    products = list(_fp8_products(skeleton, device))
    # Neighbouring row counts share kernels, which processes side by side would each compile.
    random.Random(0).shuffle(products)
    return [*slow, *own, *products, *quick]


def _is_triton(kernel: VllmJitKernel) -> bool:
    return isinstance(kernel, VllmTritonJitKernel)


def _announced_kernels(skeleton: Skeleton) -> list[tuple[VllmJitKernel, object]]:
    """Let vLLM's own warm-up expand its registry, and note what it would compile."""
    found: list[tuple[VllmJitKernel, object]] = []

    def note(kernel: VllmJitKernel, keys: list[object]) -> None:
        found.extend((kernel, key) for key in sorted(keys, key=repr))

    with (
        patch.object(VllmJitKernel, "compile_many", note),
        patch.object(VllmTritonJitKernel, "compile_many", note),
        set_current_vllm_config(skeleton.config),
    ):
        skeleton.registry.warmup()
    return [(kernel, key) for kernel, key in found if not isinstance(kernel, VllmCuTeDSLJitKernel)]


def _own_kernels(skeleton: Skeleton, device: torch.device) -> list[Job]:
    programs = {
        Program.of(method.experts(layer), layer.top_k): None
        for layer in skeleton.modules
        if isinstance(method := getattr(layer, "quant_method", None), PackedExpertsMethod)
    }
    methods = [getattr(layer, "quant_method", None) for layer in skeleton.modules]
    dense = {DenseProgram(method.bits): None for method in methods if isinstance(method, PackedCopy)}
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    every: list[CudaProgram] = [*programs, *dense]
    return [partial(cached_cubin, program, architecture) for program in every]


def _fp8_products(skeleton: Skeleton, device: torch.device) -> Iterator[Job]:
    """DeepGEMM chooses a kernel by the number of rows and compiles it at its first launch.

    vLLM's own warm-up tries only some row counts. These jobs try them all.
    """
    if not is_deep_gemm_supported():
        return
    linear = [layer for layer in skeleton.modules if isinstance(layer, LinearBase)]
    for layer in linear:
        if isinstance(layer.quant_method, PackedCopy):
            layer.quant_method = layer.quant_method.stock
    layers = {
        (layer.weight.shape, getattr(layer, "is_bmm", False)): layer
        for layer in linear
        if layer.weight.dtype == torch.float8_e4m3fn or isinstance(layer.quant_method, BackToFp8)
    }
    for layer in layers.values():
        for parameter in layer.to_empty(device=device).parameters():
            parameter.data.fill_(1)
        with set_current_vllm_config(skeleton.config):
            layer.quant_method.process_weights_after_loading(layer)
    most = skeleton.config.scheduler_config.max_num_batched_tokens
    for module in skeleton.modules:
        if deep_gemm_warmup._deep_gemm_linear_data(module) or deep_gemm_warmup._fp8_einsum_warmup_data(
            module
        ):
            for first in range(1, most + 1, _ROWS_IN_A_JOB):
                yield partial(_multiply, module, range(first, min(first + _ROWS_IN_A_JOB, most + 1)))


def _multiply(module: torch.nn.Module, rows: range) -> None:
    """Run vLLM's DeepGEMM warm-up for one module and these row counts."""
    with patch.multiple(
        deep_gemm_warmup,
        _get_fp8_gemm_nt_m_values=lambda *_: rows,
        _get_fp8_einsum_m_values=lambda *_: rows,
        FP8_GEMM_NT_WARMUP_CACHE=set(),
        FP8_EINSUM_WARMUP_CACHE=set(),
    ):
        if weights := deep_gemm_warmup._deep_gemm_linear_data(module):
            deep_gemm_warmup._deepgemm_fp8_gemm_nt_warmup(*weights, rows[-1])
        else:
            weights = deep_gemm_warmup._fp8_einsum_warmup_data(module)
            deep_gemm_warmup._deepgemm_fp8_einsum_warmup(*weights, rows[-1])
