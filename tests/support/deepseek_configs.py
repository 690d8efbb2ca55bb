"""The DeepSeek-V4-Flash recipes and configurations that the tests use."""

from sparkserve_mods.selftest.configs import real_config as real_config
from sparkserve_mods.selftest.configs import tiny_config as tiny_config

RECIPES = {"exl3": "deepseek-v4-flash-exl3-k2", "hybrid-iq2": "deepseek-v4-flash-hybrid-iq2"}
MODS = tuple(RECIPES)


def native_config():
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return real_config("exl3") | {"quantization_config": fp8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"}}
