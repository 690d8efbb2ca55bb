"""DeepSeek-V4.1 built with disk-backed Engram layers, and the runner's hook that stages their rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf
from vllm.models.deepseek_v41.common.mm_preprocess import image_sentinel_mask
from vllm.models.deepseek_v41.nvidia import model as stock
from vllm.models.deepseek_v41.nvidia.model_state import DeepseekV41ModelState
from vllm.models.deepseek_v41.nvidia.vl_model import DeepseekV41ForCausalLM
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from sparkserve_mods.engram_disk.errors import EngramDiskError
from sparkserve_mods.engram_disk.layers import DiskEngram, StagedTable, Stager
from sparkserve_mods.engram_disk.store import configured_cache_size

logger = init_logger(f"vllm.{__name__}")


class StagingModelState(DeepseekV41ModelState):
    """Stages the tables' rows for each step.

    The runner calls `prepare_inputs` before every forward pass and every replay of a graph.
    """

    def prepare_inputs(
        self, input_batch: InputBatch, req_states: RequestState
    ) -> dict[str, torch.Tensor | None]:
        inputs = super().prepare_inputs(input_batch, req_states)
        hasher = self.model.language_model.model.engram_hash
        tokens, lookback = input_batch.input_ids, self.lookback_token_ids
        # The same hashes that the forward pass is about to compute.
        if hasher.ensure_cache():
            hashes = hasher(
                tokens,
                input_batch.positions,
                input_batch.query_start_loc[: input_batch.num_reqs + 1],
                image_sentinel_mask(tokens),
                lookback,
                image_sentinel_mask(lookback),
            )
        else:
            hashes, _ = hasher.dummy_hashes(tokens)
        try:
            self.model.engram_stager.stage(hashes)
        except EngramDiskError as problem:
            # Above rank 0, vLLM logs an exception and takes the next call, while the other ranks wait for
            # this one in a collective. An orderly exit could wait for them in turn. A dead worker is noticed.
            logger.critical("%s", problem)
            os._exit(1)
        return inputs


class DiskEngramDeepseekV41(DeepseekV41ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        if unsupported := _unsupported_options(vllm_config):
            raise EngramDiskError(f"it cannot run with {', '.join(unsupported)}. Remove that from the flags.")
        cache_size = configured_cache_size()
        with _building_disk_engrams():
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        tables = [module for module in self.modules() if isinstance(module, StagedTable)]
        built, expected = [table.layer_id for table in tables], list(self.config.engram_layer_ids)
        if not built or built != expected:
            raise EngramDiskError(f"it serves layers {built}, and the model's Engram layers are {expected}")
        if (state := super().get_model_state_cls()) is not DeepseekV41ModelState:
            raise EngramDiskError(
                f"vLLM chose {state.__name__} for this GPU and decode backend, and rows are staged only with "
                "the default one that a GB10 gets. Remove `decode_backend` from --kernel-config."
            )
        self.engram_stager = Stager(tables, _checkpoint_folder(vllm_config), cache_size)

    def get_model_state_cls(self) -> type[StagingModelState]:
        return StagingModelState


@contextmanager
def _building_disk_engrams() -> Iterator[None]:
    """Have vLLM build our Engram class in place of its own.

    vLLM's decoder layer names the Engram class directly, and that class allocates its table at once.
    """
    original, stock.Engram = stock.Engram, DiskEngram
    try:
        yield
    finally:
        stock.Engram = original


def _unsupported_options(config: VllmConfig) -> list[str]:
    parallel, load = config.parallel_config, config.load_config
    # Other ways of loading read each file whole, tables and all.
    lazy = load.safetensors_load_strategy in (None, "lazy")
    in_use = {
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "peer_group_size in --engram-config": config.engram_config and config.engram_config.peer_group_size,
        f"--load-format {load.load_format}": load.load_format not in ("auto", "hf", "safetensors"),
        f"--safetensors-load-strategy {load.safetensors_load_strategy}": not lazy,
        "enable_multithread_load": load.model_loader_extra_config.get("enable_multithread_load"),
    }
    return [option for option, used in in_use.items() if used]


def _checkpoint_folder(config: VllmConfig) -> Path:
    """The folder that vLLM's default loader will read."""
    model, load = config.model_config, config.load_config
    if Path(model.model).is_dir():
        return Path(model.model)
    patterns = ["*.safetensors"]
    return Path(
        download_weights_from_hf(
            model.model, load.download_dir, patterns, model.revision, ignore_patterns=load.ignore_patterns
        )
    )
