"""Lets vLLM's routers serve any number of experts up to 384.

Its Triton router takes 256 or 384, and its compiled one, which the hash layers use, a fixed list that lacks
216. So a gate is padded to one of those two sizes, with experts that no token can choose.
"""

import math

from torch import nn
from torch.nn import functional
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

_ROUTED_COUNTS = (256, 384)


class _PaddedGate(UnquantizedLinearMethod):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        # The router holds these parameters, so only their data may be replaced.
        padding = self._count - len(layer.weight)
        layer.weight.data = functional.pad(layer.weight.data, (0, 0, 0, padding))
        for bias in (layer.e_score_correction_bias, getattr(layer, "bias_vl", None)):
            if bias is not None:
                bias.data = functional.pad(bias.data, (0, padding), value=-math.inf)
        super().process_weights_after_loading(layer)


def pad_gates(model: nn.Module) -> None:
    """Prepare a model that has just been built. Its gates are padded once their weights are loaded."""
    for name, gate in model.named_modules():
        if name.endswith(".ffn.gate"):
            count = next((each for each in _ROUTED_COUNTS if each >= len(gate.weight)), 0)
            if count > len(gate.weight):
                gate.quant_method = _PaddedGate(count)
