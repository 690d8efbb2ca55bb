"""The `exl3` quantization method of vLLM."""

from vllm.model_executor.layers.quantization import register_quantization_config

from sparkserve_mods.exl3.config import NAME, ExllamaConfig
from sparkserve_mods.exl3.deepseek import Exl3Config as Exl3Config
from sparkserve_mods.exl3.experts import Exl3Method as Exl3Method
from sparkserve_mods.exl3.loader import Exl3Loader


def register() -> None:
    """`Exl3Config` is DeepSeek V4's. `ExllamaConfig` claims the checkpoints of every other architecture."""
    Exl3Config.register()
    register_quantization_config(NAME)(ExllamaConfig)
    Exl3Loader.register()
