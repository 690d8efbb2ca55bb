"""Hooks into vLLM's drafting. The model's own classes call `layers.slim_target` and `slim_drafter`."""

import os
from functools import cache

from vllm.config import SchedulerConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig

from sparkserve_mods.lean.levers import read_levers
from sparkserve_mods.lean.scheduler import AdaptiveDrafts, adapts


@cache
def install() -> None:
    """Other models than DeepSeek V4 pass through these unchanged."""
    levers = read_levers(os.environ)
    if levers.lean_step:
        DSparkSpeculatorConfig.speculator_class = "sparkserve_mods.lean.speculator.LeanSpeculator"
    if levers.adaptive_draft:
        _vary_draft_lengths()


def _vary_draft_lengths() -> None:
    """Extend whichever scheduler vLLM chooses, and have it capture graphs for every length."""
    stock_class, stock_lengths = SchedulerConfig.get_scheduler_cls, VllmConfig.get_decode_cudagraph_query_lens

    def scheduler_class(config: SchedulerConfig) -> type:
        stock = stock_class(config)
        return type(f"Adaptive{stock.__name__}", (AdaptiveDrafts, stock), {})

    def query_lengths(config: VllmConfig, decode_query_len: int) -> dict[int, int]:
        if not adapts(config):
            return stock_lengths(config, decode_query_len)
        return dict.fromkeys(range(2, decode_query_len + 1), config.scheduler_config.max_num_seqs)

    SchedulerConfig.get_scheduler_cls = scheduler_class
    VllmConfig.get_decode_cudagraph_query_lens = query_lengths
