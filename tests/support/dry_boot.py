"""Starts a recipe's command on the hollow GB10, in a process of its own, and reports what happened."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from sparkserve.base.paths import project_root
from sparkserve.container.caches import cache_variables
from sparkserve.recipes.catalogue import find_recipe, load_recipe
from tests.support import hollow_gpu

GIB = 1 << 30


class BootFailed(Exception):
    pass


@dataclass
class Boot:
    launches: dict
    """By `library.kernel`."""
    captured: dict
    """The launches that went into a CUDA graph."""
    asked: dict
    """The variants that each library was asked to compile."""
    model_gib: float
    peak_gib: float | None
    """Of activations, above the model and its buffers. An encoder has no cache, and none of these three."""
    cache_gib: float | None
    full_requests: float | None
    """How many requests of the greatest length the KV cache holds."""
    context: int
    longest_prompt: int
    """Of those that were prefilled."""


def snapshot(folder, model):
    """The folder in which a start in `folder` looks for the weights of a recipe's `model` or `drafter`."""
    repository = folder / "hub" / f"models--{model.repo.replace('/', '--')}"
    revision = model.revision or "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    (weights := repository / "snapshots" / revision).mkdir(parents=True)
    return weights


def boot_recipe(name, folder, settings=None, **options):
    """Starts a recipe of the catalogue, with a few layers of its model."""
    from tests.support import catalogue_configs
    from tests.support.simulated_spark import recipe_node

    recipe = load_recipe(find_recipe(name, folder)).recipe
    for weights in filter(None, (recipe.model, recipe.drafter)):
        catalogue_configs.write(weights.repo, snapshot(folder, weights))
    dummy_weights = not catalogue_configs.MODELS[recipe.model.repo].has_weights
    settings = dict(settings or {})
    if "ENGRAM_CACHE_GIB" in recipe.settings:  # It would take this machine's real memory.
        settings["ENGRAM_CACHE_GIB"] = recipe.setting("ENGRAM_CACHE_GIB").minimum
    return boot(recipe_node(name, folder, **settings), folder, dummy_weights=dummy_weights, **options)


def boot(node, folder, *, compilers=False, dummy_weights=False, prepare=None, prompt_limit=None):
    """`prepare` names a function, as `module:name`, for the engine's process to call first."""
    caches = cache_variables(folder, "caches", {})
    kept = cache_variables(hollow_gpu.FOLDER, "compiled", {})
    # vLLM's own cache would skip tracing the model. Without compilers, two more would keep placeholders.
    for name in kept.keys() - {"VLLM_CACHE_ROOT", "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"}:
        if compilers or name not in ("DG_JIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            caches[name] = kept[name]
    environ = os.environ | node.env | caches | hollow_gpu.environment()
    environ |= {
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_CUBINS_REPOSITORY": "http://127.0.0.1:9",
        "FLASHINFER_NVCC_THREADS": "1",
        "MAX_JOBS": "1",
        "OMP_NUM_THREADS": "1",
    }
    order = {"argv": node.argv, "compilers": compilers, "dummy_weights": dummy_weights, "prepare": prepare}
    order["prompt_limit"] = prompt_limit
    log, result = folder / "engine.log", folder / "boot.json"
    command = [sys.executable, "-u", "-m", "tests.support.hollow_engine", json.dumps(order), result]
    with log.open("w") as output:
        engine = subprocess.run(command, env=environ, cwd=project_root(), stdout=output, stderr=output)
    if engine.returncode:
        raise BootFailed(f"status {engine.returncode}; the end of {log}:\n{log.read_text()[-6000:]}")
    return Boot(**json.loads(result.read_text()))
