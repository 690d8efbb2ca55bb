"""Boots vLLM's own engine core and GPU worker on a hollow GB10, up to the point where it would serve.

That is: loading, the drafter, the memory profile, the KV cache, the warm-up steps and graph capture.
"""

from collections import Counter
from copy import copy
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tests.support import hollow_kernels
from tests.support.hollow_gpu import DEVICE, TOTAL_BYTES
from tests.support.hollow_kernels import gpu

GIB = 1 << 30


@dataclass
class Boot:
    launches: Counter
    captured: Counter
    """The launches that went into a CUDA graph."""
    compiled: dict
    model_gib: float
    peak_gib: float
    """Of activations, above the model and its buffers."""
    cache_gib: float
    full_requests: float
    """How many requests of the greatest length the KV cache holds."""


def boot(config, compile_triton):
    """Changes the process for good."""
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker.gpu_worker import Worker

    hollow_kernels.install(compile_triton)
    _replace_memory_calls()
    Worker.init_device = _init_device
    config.device_config.device = DEVICE
    core = EngineCore(config, UniProcExecutor, collect_stats=False)
    runner = core.model_executor.driver_worker.worker.model_runner
    return Boot(
        gpu.launches,
        +gpu.captured,
        hollow_kernels.compiled,
        model_gib=runner.model_memory_usage / GIB,
        peak_gib=runner.extensible_kv_cache.reserved_headroom_bytes / GIB,
        cache_gib=gpu.mapped / GIB,
        full_requests=get_max_concurrency_for_kv_cache_config(config, core.scheduler.kv_cache_config),
    )


def _replace_memory_calls():
    from vllm.utils import extensible_tensor, mem_utils, torch_utils
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    def virtual_memory():
        return SimpleNamespace(available=torch.accelerator.get_memory_info()[0], total=TOTAL_BYTES)

    mem_utils.psutil = SimpleNamespace(virtual_memory=virtual_memory)
    torch_utils.prev_set_stream = lambda stream: None
    gpu_worker.vmm_unavailable_reason = lambda *_: None
    extensible_tensor.get_vmm_driver = gpu.memory_driver
    extensible_tensor.uint8_tensor_from_ptr = lambda address, size, device: gpu.mapped_tensor(size)
    extensible_kv_cache.ExtensibleTensor = lambda size, device, **more: extensible_tensor.ExtensibleTensor(
        size, torch.device("cuda:0"), **more
    )


def _init_device(worker):
    from vllm.utils.mem_utils import MemorySnapshot
    from vllm.v1.worker.gpu_worker import request_memory

    worker.device = DEVICE
    _join_as_rank_zero(worker)
    worker.init_snapshot = MemorySnapshot(device=DEVICE)
    worker.init_free_memory = worker.init_snapshot.free_memory
    worker.requested_memory = request_memory(worker.init_snapshot, worker.cache_config)
    worker._init_workspace_and_model_runner()


def _join_as_rank_zero(worker):
    """The other ranks are absent, and their collectives give results of the right shape."""
    from vllm.config import ParallelConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    alone = copy(worker.vllm_config)
    alone.parallel_config = ParallelConfig()
    with set_current_vllm_config(alone):
        init_worker_distributed_environment(alone, 0, worker.distributed_init_method, 0, "gloo")
    if (ranks := worker.parallel_config.tensor_parallel_size) > 1:
        group = parallel_state._TP = copy(parallel_state._TP)
        group.world_size = ranks
        group.all_reduce = lambda tensor: gpu.launch("nccl.all_reduce") or tensor.clone()
        group.all_gather = lambda tensor, dim=-1: torch.cat([tensor] * ranks, dim)
