"""vLLM's CUDA code paths on a machine with no GPU: a process in which the device claims to be a GB10.

Only device calls are replaced, and no kernel runs. `load` keeps real tensors on the CPU, and stops after the
`nvidia` model classes' `load_weights`. `dry_boot.py` goes through the whole start, with no data.
"""

import io
import logging
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import ModuleSpec
from multiprocessing import get_context
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from sparkserve.base.entries import Entry
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import read_request


@dataclass
class Loaded:
    classes: list[str]
    """The model's class and its bases."""
    attention: str
    parameters: dict
    warnings: list[str]


class SimulatedSpark(ProcessPoolExecutor):
    """vLLM chooses its platform once, so the simulation needs a process of its own."""

    def __init__(self, cache_folder):
        super().__init__(1, get_context("spawn"), _become_spark_with_compilers, (cache_folder,))

    def configure(self, argv):
        """What vLLM makes of a command, as plain values."""
        return self.submit(_plainly, _describe_config, argv).result()

    def load(self, argv, *, drafter=False, rank=0):
        loaded = self.submit(_plainly, _load, argv, drafter, rank).result()
        return replace(loaded, parameters=torch.load(io.BytesIO(loaded.parameters)))


def recipe_argv(recipe, checkpoint, **settings):
    """The head's command for a shipped recipe, with its weights taken from `checkpoint`."""
    return list(recipe_node(recipe, checkpoint, **{"MODEL_PATH": checkpoint, **settings}).argv)


def recipe_node(recipe, folder, **settings):
    overrides = [Entry(name, str(value), "the test") for name, value in settings.items()]
    request = read_request(recipe, {"CUTE_DSL_ARCH": "sm_121a"}, folder=folder, overrides=overrides)
    return make_plan(replace(request, assume_nodes=True)).accepted().nodes[0]


def _plainly(function, *arguments):
    """Unpickling vLLM's errors, or ours, would import vLLM into pytest's process."""
    try:
        return function(*arguments)
    except ValueError as error:
        raise ValueError(str(error)) from error


def _become_spark_with_compilers(cache_folder):
    """vLLM looks for Triton's driver and for DeepGEMM once, and without them takes paths no Spark takes."""
    from triton.backends import backends

    os.environ.update(
        FLASHINFER_CUDA_ARCH_LIST="12.1a",
        FLASHINFER_WORKSPACE_BASE=str(cache_folder),
        TRITON_CACHE_DIR=str(cache_folder / "triton"),
        HF_HUB_CACHE=str(cache_folder / "hub"),
        GLOO_SOCKET_IFNAME="lo",
    )
    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    sys.modules["deep_gemm"] = MagicMock(__spec__=ModuleSpec("deep_gemm", None))
    _become_spark(cache_folder)
    from vllm.utils import deep_gemm

    deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
    deep_gemm._nvcc_version = lambda path: (13, 2)


def _become_spark(cache_folder):
    os.environ.update(
        SPARKSERVE_MODS="exl3,hybrid-iq2",
        CUDA_VISIBLE_DEVICES="-1",
        VLLM_CACHE_ROOT=str(cache_folder),
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        HF_HUB_OFFLINE="1",
        FLASHINFER_CUBINS_REPOSITORY="http://127.0.0.1:9",  # vLLM would otherwise try NVIDIA's server.
    )
    torch.set_num_threads(1)
    # The compiled kernels link against the driver.
    for library in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[library] = ModuleType(library)
    for query in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{query}", lambda capability: True)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Spark(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(12, 1))
        get_device_name = classmethod(lambda *_, **__: "NVIDIA GB10")
        get_device_total_memory = classmethod(lambda *_, **__: 121 << 30)
        num_compute_units = classmethod(lambda *_, **__: 48)
        device_count = classmethod(lambda *_: 1)
        is_integrated_gpu = classmethod(lambda *_, **__: True)
        is_pin_memory_available = classmethod(lambda *_: False)
        is_arch_support_pdl = classmethod(lambda *_: True)

    vllm.platforms.current_platform = Spark()
    from vllm.utils import flashinfer

    flashinfer.has_flashinfer = lambda: True  # It looks for the image's CUDA compiler.
    _parser()  # It loads the plugins before any model code, as `vllm serve` does.

    from vllm.model_executor.models import registry

    # Another process would not see this platform.
    registry._run_in_subprocess = lambda function: function()


@cache
def _parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    return parser


def _engine_config(argv):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = _parser().parse_args(argv[1:])
    arguments.model = arguments.model_tag
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def _describe_config(argv):
    config = _engine_config(argv)
    speculation = config.speculative_config
    return SimpleNamespace(
        quantization=config.model_config.quantization,
        ranks=config.parallel_config.tensor_parallel_size,
        graph_sizes=config.compilation_config.cudagraph_capture_sizes,
        draft_tokens=speculation.num_speculative_tokens if speculation else 0,
        draft_revision=speculation.draft_model_config.revision if speculation else None,
    )


def _groups(rank, ranks):
    """Stand-ins for the NCCL groups. Loading asks them only for ranks and sizes."""

    def group(rank=0, size=1):
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        return MagicMock(rank=rank, rank_in_group=rank, local_rank=0, world_size=size, **ends)

    shared = dict.fromkeys(("_WORLD", "_TP", "_EP"), group(rank, ranks))
    return shared | dict.fromkeys(("_PP", "_DP", "_PCP", "_DCP"), group())


def _load(argv, drafter, rank):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.models.utils import get_draft_quant_config
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = _engine_config(argv)
    model_config = config.speculative_config.draft_model_config if drafter else config.model_config
    if drafter:
        config.quant_config = get_draft_quant_config(config)
    config.kernel_config.enable_jit_warmup = False
    loader = get_model_loader(config.load_config)
    with (
        patch.multiple(parallel_state, **_groups(rank, config.parallel_config.tensor_parallel_size)),
        patch.multiple(torch.cuda, Stream=MagicMock, Event=MagicMock),
        # So small that the tiny experts are copied in several pieces, as the real ones are.
        patch("sparkserve_mods.moe.method._PIECE_BYTES", 1 << 14),
        patch.object(torch.ops, "_C", MagicMock()),
        patch.object(type(current_platform), "device_type", "cpu"),
        patch.object(logging.getLogger("vllm.sparkserve_mods.deepseek_v4.loading"), "warning") as warning,
        set_current_vllm_config(config),
        set_default_torch_dtype(model_config.dtype),
    ):
        with torch.device("cpu"):
            model = loader.create_model(config, model_config)
        loader.load_weights(model, model_config)
    saved = io.BytesIO()
    torch.save(
        {name: value.data.as_subclass(torch.Tensor) for name, value in model.named_parameters()}, saved
    )
    return Loaded(
        classes=[f"{base.__module__}.{base.__name__}" for base in type(model).__mro__],
        attention=type(getattr(model, "language_model", model).model.layers[0].attn).__name__,
        parameters=saved.getvalue(),
        warnings=[call.args[0] % call.args[1:] for call in warning.call_args_list],
    )
