"""vLLM's GPU worker, which checks in every step and graph that each complete page holds its final tokens.

It keeps a 16-bit copy of whatever is written to each slot, packs those copies afresh, and compares the bytes.
"""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import torch
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.v1.worker.gpu_worker import Worker as StockWorker

from sparkserve_mods.packed_kv.layer import Layer
from tests.support.page_copies import COUNTS, FOLDER_VARIABLE, MISTAKE, Copies


class Worker(StockWorker):
    def load_model(self, **options):
        if not find_spec("cutlass"):
            GateLinear.allow_bf16x3_router_gemm = property(lambda _: False, lambda *_: None)
        self._copies, self._mistaken = {}, torch.zeros((), dtype=torch.bool, device=self.device)
        real_attend = Layer.attend

        def attend(layer, step, cache, queries, keys, values, *rest):
            if layer not in self._copies:
                self._copies[layer] = Copies(layer.shape, self.cache_config.num_gpu_blocks_override, cache)
            copies = self._copies[layer]
            real_attend(
                layer, copies.record(step, keys, values, self._mistaken), cache, queries, keys, values, *rest
            )
            copies.compare(step, cache)

        super().load_model(**options)
        Layer.attend = attend

    def execute_model(self, scheduler_output):
        self._mistaken.fill_(Path(os.environ[FOLDER_VARIABLE], MISTAKE).exists())
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        written = Path(os.environ[FOLDER_VARIABLE], "partial")
        written.write_text(json.dumps([copies.report() for copies in self._copies.values()]))
        written.replace(written.with_name(COUNTS))
        return output
