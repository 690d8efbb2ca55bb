"""Builds a command's model without its weights, to learn which kernels it will ask for."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from vllm.config import ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import get_draft_quant_config
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.plugins import load_general_plugins
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.workspace import init_workspace_manager


@dataclass(frozen=True)
class Skeleton:
    config: VllmConfig
    modules: list[torch.nn.Module]
    """Of the model and its drafter. Their parameters have shapes and no memory."""
    registry: JitWarmupRegistry
    """The kernels that those modules have announced to vLLM."""


def engine_config(argv: Sequence[str]) -> VllmConfig:
    """What vLLM makes of a `vllm serve` command."""
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = parser.parse_args(argv[1:])
    arguments.model = arguments.model_tag
    return AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)


def build_skeleton(config: VllmConfig, device: torch.device, rendezvous: Path) -> Skeleton:
    """Build one rank's model in this process, alone. `rendezvous` is a file name for its own use."""
    load_general_plugins()
    alone = copy(config)
    alone.parallel_config = ParallelConfig()
    with set_current_vllm_config(alone):
        init_worker_distributed_environment(alone, 0, f"file://{rendezvous}", 0, "gloo")
    # The layers ask only how many ranks share their weights, and every rank gets the same shapes.
    get_tp_group().world_size = config.parallel_config.tensor_parallel_size
    init_workspace_manager(device)

    models = [(config, config.model_config)]
    if config.speculative_config and config.speculative_config.method == "dspark":
        drafting = copy(config)
        drafting.quant_config = get_draft_quant_config(config)
        models.append((drafting, config.speculative_config.draft_model_config))
    registry = JitWarmupRegistry(config)
    with registry.activate(), set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
        built = [initialize_model(engine, model_config=model) for engine, model in models]
    return Skeleton(config, [module for model in built for module in model.modules()], registry)
