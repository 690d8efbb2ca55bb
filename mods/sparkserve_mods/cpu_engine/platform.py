"""The vLLM platform of the CPU engine."""

import os
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from sparkserve_mods.cpu_engine.errors import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# With a GPU in sight Triton has a driver, and vLLM would launch GPU kernels on CPU tensors.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Report no architecture that vLLM has kernels for, so that it takes its generic paths."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the wheel holds CUDA kernels only."""

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        _refuse_unsupported(vllm_config)
        if _is_deepseek_v4(vllm_config):
            # Its layers would ask for Triton kernels to be compiled.
            vllm_config.kernel_config.enable_jit_warmup = False
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "sparkserve_mods.cpu_engine.worker.TorchCpuWorker"
        # CpuPlatform adds a worker process in order to bind threads. Keep the processes that a GPU gets.
        executor = parallel.distributed_executor_backend
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor


def _is_deepseek_v4(config: "VllmConfig") -> bool:
    return config.model_config is not None and config.model_config.hf_config.model_type == "deepseek_v4"


def _refuse_unsupported(config: "VllmConfig") -> None:
    if config.speculative_config is not None:
        raise unsupported("speculative decoding", "Remove --speculative-config.")
    model = config.model_config
    if model is None or _is_deepseek_v4(config):
        return
    if (cache_dtype := config.cache_config.cache_dtype).startswith("fp8"):
        raise unsupported(f"--kv-cache-dtype {cache_dtype} for this model", "Remove that flag.")
    if model.use_mla:
        raise unsupported("multi-head latent attention, except DeepSeek V4's")
    if model.is_hybrid or model.is_attention_free:
        raise unsupported("Mamba and linear-attention layers")
    if model.uses_mrope:
        raise unsupported("multimodal rotary positions")
