"""The DeepSeek-V4-Flash recipes and configurations that the tests use."""

import yaml

from sparkserve.base.paths import project_root
from sparkserve_mods.selftest.configs import real_config as real_config
from sparkserve_mods.selftest.configs import tiny_config as tiny_config

RECIPES = {"exl3": "deepseek-v4-flash-exl3-k2", "hybrid-iq2": "deepseek-v4-flash-hybrid-iq2"}
MODS = tuple(RECIPES)


def native_config():
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return real_config("exl3") | {"quantization_config": fp8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"}}


def cpu_recipe(mod, checkpoint):
    """The shipped recipe, changed only where a CPU or the tiny model requires it."""
    recipe = yaml.safe_load((project_root() / "recipes" / f"{RECIPES[mod]}.yaml").read_text())
    recipe |= {"model": {"repo": str(checkpoint)}, "device": "cpu", "mods": ["cpu-engine", mod], "warmup": []}
    recipe["settings"] |= {"MAX_MODEL_LEN": 1024, "SERVED_MODEL_NAME": "tiny"}
    del recipe["settings"]["GPU_MEMORY_UTILIZATION"]
    recipe["settings"].pop("DSPARK_TOKENS", None)
    recipe["args"] |= {"speculative-config": None, "enforce-eager": True, "kv-cache-memory-bytes": "256M"}
    recipe["env"] |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    path = checkpoint.with_name(f"tiny-{mod}.yaml")
    path.write_text(yaml.safe_dump(recipe))
    return path
