"""DSpark with a 4-bit copy of the head, and the Markov bias for the best candidates only."""

import torch
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from sparkserve_mods.lean.layers import with_packed_copy
from sparkserve_mods.lean.levers import DRAFTER_BITS

CANDIDATES = 4096
"""The tokens that may be drafted at a position: the likeliest, before the bias."""


class LeanSpeculator(DSparkSpeculator):
    def load_draft_model(
        self, target_model: torch.nn.Module, target_attn_layer_names: set[str]
    ) -> torch.nn.Module:
        model = super().load_draft_model(target_model, target_attn_layer_names)
        if not getattr(model, "is_lean", False):
            return model
        if self.speculative_config.draft_lm_head_quantization is None:
            model.lm_head = with_packed_copy(model.lm_head, DRAFTER_BITS)
        if self.vocab_size > CANDIDATES:
            self._draft_topk = CANDIDATES
            model.apply_markov_bias_gathered = model.model.markov_head.apply_bias_gathered
        return model
