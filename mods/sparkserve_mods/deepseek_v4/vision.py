"""vLLM's DeepSeek V4 with a vision tower, loaded as strictly as the text model inside it."""

from vllm.config import VllmConfig
from vllm.models import deepseek_v4 as stock

from sparkserve_mods.deepseek_v4.loading import Weights


class DeepseekV4ForConditionalGeneration(stock.DeepseekV4ForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.language_model.is_wrapped = True

    def is_unused_checkpoint_weight(self, name: str) -> bool:
        return self.language_model.is_unused_checkpoint_weight(name)

    def load_weights(self, weights: Weights) -> set[str]:
        return self.language_model.load_into(self, weights, super().load_weights)
