"""The DeepSeek-V4-Flash recipes and configurations that the tests use."""

import yaml

from sparkserve.base.paths import project_root
from sparkserve_mods.selftest.configs import drafter_config as drafter_config
from sparkserve_mods.selftest.configs import real_config as real_config
from sparkserve_mods.selftest.configs import tiny_config as tiny_config

RECIPES = {"exl3": "deepseek-v4-flash-exl3-k2", "hybrid-iq2": "deepseek-v4-flash-hybrid-iq2"}
MODS = tuple(RECIPES)
PRUNED, MIXED, VISION = "exl3-216", "exl3-k2.1", "exl3-vision-k2.2"
KINDS = RECIPES | {
    PRUNED: "deepseek-v4-flash-exl3-216",
    MIXED: "deepseek-v4-flash-exl3-k2.1",
    VISION: "deepseek-v4-flash-vision-exl3-k2.2",
}
"""The recipe of each kind of checkpoint."""


def mod_of(kind):
    return kind if kind in MODS else "exl3"


def native_config():
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return real_config("exl3") | {"quantization_config": fp8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"}}


def cpu_recipe(mod, checkpoint):
    """The shipped recipe, changed only where a CPU or the tiny model requires it."""
    recipe = yaml.safe_load((project_root() / "recipes" / f"{RECIPES[mod]}.yaml").read_text())
    recipe |= {"model": {"repo": str(checkpoint)}, "device": "cpu", "mods": ["cpu-engine", mod], "warmup": []}
    recipe["settings"] |= {"MAX_MODEL_LEN": 1024, "SERVED_MODEL_NAME": "tiny"}
    del recipe["settings"]["GPU_MEMORY_UTILIZATION"]
    recipe.pop("drafter", None)
    recipe["settings"].pop("DSPARK_TOKENS", None)
    recipe["args"] |= {"speculative-config": None, "enforce-eager": True, "kv-cache-memory-bytes": "256M"}
    recipe["env"] |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    path = checkpoint.with_name(f"tiny-{mod}.yaml")
    path.write_text(yaml.safe_dump(recipe))
    return path
