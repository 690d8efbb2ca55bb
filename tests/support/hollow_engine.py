"""The process of a simulated start: vLLM's own engine core and GPU worker, on the hollow GB10.

It loads the model and the drafter, profiles memory, makes the KV cache, warms up, captures graphs, and then
prefills prompts up to the longest allowed. `dry_boot.py` starts it.
"""

import faulthandler
import json
import os
import pkgutil
import sys
from copy import copy
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support import hollow_kernels, simulated_spark
from tests.support.dry_boot import GIB


def main(argv, compilers, dummy_weights, prepare, prompt_limit):
    faulthandler.enable()
    del os.environ["LD_PRELOAD"]  # The compilers need no GPU.
    _choose_platform()
    hollow_kernels.install(compilers)
    config = simulated_spark._engine_config(argv)
    if dummy_weights:
        _load_no_files(config)
        _give_cache_scales()
    else:
        _spare_the_weights()
    _share_memory_with_the_host()
    _run_alone()
    if prepare:
        pkgutil.resolve_name(prepare)()

    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    core = EngineCore(config, UniProcExecutor, collect_stats=False)
    longest_prompt = _prefill(core, config, prompt_limit)
    runner = core.model_executor.driver_worker.worker.model_runner
    cache = core.scheduler.kv_cache_config
    memory, has_cache = getattr(runner, "extensible_kv_cache", None), bool(cache.kv_cache_groups)
    launches, captured = hollow_kernels.launches()
    return {
        "launches": launches,
        "captured": captured,
        "asked": {library: sorted(variants) for library, variants in hollow_kernels.asked.items()},
        "model_gib": runner.model_memory_usage / GIB,
        "peak_gib": memory.reserved_headroom_bytes / GIB if has_cache else None,
        "cache_gib": memory.physical_bytes / GIB if has_cache else None,
        "full_requests": get_max_concurrency_for_kv_cache_config(config, cache) if has_cache else None,
        "context": config.model_config.max_model_len,
        "longest_prompt": longest_prompt,
    }


def _choose_platform():
    """There is no NVML, so vLLM must ask CUDA about the device."""
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    vllm.platforms.current_platform = NonNvmlCudaPlatform()
    simulated_spark._parser()  # It loads the plugins before any model code, as `vllm serve` does.
    from vllm.model_executor.models import registry
    from vllm.utils import flashinfer

    registry._run_in_subprocess = lambda function: function()
    flashinfer.has_nvidia_artifactory = lambda: True  # as on a Spark that is online, but without asking


def _share_memory_with_the_host():
    """On a GB10, vLLM takes the host's free memory for the device's."""
    from vllm.utils import mem_utils

    def virtual_memory():
        free, total = torch.cuda.mem_get_info()
        return SimpleNamespace(available=free, total=total)

    mem_utils.psutil = SimpleNamespace(virtual_memory=virtual_memory)


def _run_alone():
    """There is no NCCL. The other ranks are absent, and collectives give results of the right shape."""
    from vllm.config import ParallelConfig, set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.v1.worker import gpu_worker

    real_join = gpu_worker.init_worker_distributed_environment

    def join(config, rank, address, local_rank, backend):
        alone = copy(config)
        alone.parallel_config = ParallelConfig()
        with set_current_vllm_config(alone):
            real_join(alone, rank, address, local_rank, "gloo")
        if (ranks := config.parallel_config.tensor_parallel_size) > 1:
            group = parallel_state._TP = copy(parallel_state._TP)
            group.world_size = ranks
            group.all_reduce = lambda tensor: tensor.clone()
            group.all_gather = lambda tensor, dim=-1: torch.cat([tensor] * ranks, dim)

    gpu_worker.init_worker_distributed_environment = join


def _load_no_files(config):
    """The mod `engram-disk` refuses the dummy loader, which therefore takes over only after it has looked."""
    from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader

    def load_weights(loader, model, model_config):
        loader.load_config.load_format = "dummy"
        DummyModelLoader(loader.load_config).load_weights(model, model_config)

    if "engram-disk" in os.environ.get("SPARKSERVE_MODS", ""):
        DefaultModelLoader.load_weights = load_weights
    else:
        config.load_config.load_format = "dummy"


def _give_cache_scales():
    """vLLM reads an fp8 cache's scales back from the device, and refuses zeros."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

    real_process = BaseKVCacheMethod.process_weights_after_loading

    def process(method, layer):
        for name, scale in layer.named_parameters(recurse=False):
            if name in ("k_scale", "v_scale"):
                scale.data = torch.ones_like(scale, device="cpu")
        real_process(method, layer)

    BaseKVCacheMethod.process_weights_after_loading = process


def _spare_the_weights():
    """Our loader would read 80 GB of zeros, and our kernels' self-test would fail."""
    from sparkserve_mods.lean import product
    from sparkserve_mods.moe.selftest import SelfTest

    real_clone = torch.Tensor.clone

    def clone(tensor, **options):
        mapped = tensor.is_cpu and tensor.nbytes >= 4096 and not tensor.untyped_storage().resizable()
        return (torch.empty_like if mapped else real_clone)(tensor, **options)

    torch.Tensor.clone = clone
    SelfTest.record = product._check = lambda *_: None


def _prefill(core, config, limit):
    """Sends prompts through the scheduler: alone, in lengths up to the greatest, and then a full batch."""
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.request import Request

    longest = limit or config.model_config.max_model_len - 1
    step = config.scheduler_config.max_num_batched_tokens
    lengths = sorted({min(length, longest) for length in (1, 7, 64, 65, 300, 2049, step + 1, longest)})
    batches = [[length] for length in lengths] + [[min(33, longest)] * config.scheduler_config.max_num_seqs]
    prefilled, pooling = 0, None
    if config.model_config.runner_type == "pooling":
        pooling = PoolingParams(task="embed" if "embed" in core.get_supported_tasks() else "classify")
        pooling.verify(config.model_config)
    for number, batch in enumerate(batches):
        sampling = SamplingParams(max_tokens=1, temperature=number % 2, top_p=0.9)
        requests = [
            Request(
                f"{number}-{row}",
                [2 + number] * length,
                None if pooling else sampling,
                pooling,
                block_hasher=core.request_block_hasher,
            )
            for row, length in enumerate(batch)
        ]
        for request in requests:
            core.add_request(request)
        # No token is ever sampled, so a request is ended once its prompt is in the cache.
        while waiting := [request for request in requests if not request.is_finished()]:
            _, ran = core.step()
            assert ran, f"the scheduler takes no more of {len(waiting)} prompts of {batch[0]} tokens"
            done = [
                request for request in waiting if request.num_computed_tokens >= request.num_prompt_tokens
            ]
            prefilled = max([prefilled, *(request.num_prompt_tokens for request in done)])
            core.abort_requests([request.request_id for request in done])
    return prefilled


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(**json.loads(sys.argv[1]))))
