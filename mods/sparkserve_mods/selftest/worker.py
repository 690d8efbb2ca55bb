"""vLLM's GPU worker, which also writes down the drafts of one request. No route of the server gives them."""

import os
from copy import copy
from pathlib import Path
from typing import Any

import torch
from vllm.v1.worker.gpu_worker import Worker

from sparkserve_mods.selftest.workloads import DRAFTS_VARIABLE, RECORDED_REQUEST


class RecordingWorker(Worker):
    _recorded: str | None = None

    def execute_model(self, scheduler_output: Any) -> Any:
        requests = list(scheduler_output.num_scheduled_tokens)
        self._recorded = requests[0] if len(requests) == 1 and RECORDED_REQUEST in requests[0] else None
        if self._recorded:  # The end of a draft that is cut short would be blanked.
            scheduler_output = copy(scheduler_output)
            scheduler_output.num_spec_tokens_to_schedule = self.model_runner.num_speculative_steps
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        if self._recorded:
            speculator = self.model_runner.speculator
            row = self.model_runner.req_states.req_id_to_index[self._recorded]
            position = int(speculator.input_buffers.positions[0])
            draft = {
                "position": position,
                "tokens": speculator.draft_tokens[0].tolist(),
                "logits": speculator.draft_logits.values[row].cpu(),
            }
            torch.save(draft, Path(os.environ[DRAFTS_VARIABLE], f"{position}.pt"))
        return output
