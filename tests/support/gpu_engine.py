"""The real engine on this machine's GPU: its environment, and the whole model with random weights."""

import json
import os
import shlex
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.deepseek_configs import KINDS, real_config
from tests.support.deepseek_headers import expected_headers, write_hollow, write_hollow_drafter
from tests.support.serving import ROOT, native_server
from tests.support.tiny_deepseek import save_tokenizer

SPARK_BYTES = 127_600_524 << 10
"""A Spark's MemTotal."""


def engine_environment():
    """One machine's loopback, and vLLM's own sampler where the packed engine lacks FlashInfer."""
    env = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {
        "CUTE_DSL_ARCH": "sm_121a",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)])),
    }
    return env if find_spec("flashinfer") else env | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}


def gpu_bytes():
    return torch.cuda.get_device_properties(0).total_memory


@contextmanager
def whole_model(mod, folder, *flags, **settings):
    """The shipped recipe at its full size, in the memory that it would have on a Spark.

    The files have headers and no data; `random_weights.Worker` fills the model on the GPU.
    """
    checkpoint, config = folder / "checkpoint", real_config(mod)
    checkpoint.mkdir()
    save_tokenizer(write_hollow(checkpoint, config, expected_headers(mod, config)), config["vocab_size"])
    extra = ["--load-format=dummy", "--worker-cls=tests.support.random_weights.Worker", *flags]
    recipe = load_recipe(catalogue()[KINDS[mod]]).recipe
    if recipe.drafter:
        (drafter := folder / "drafter").mkdir()
        speculation = {"method": "dspark", "model": str(write_hollow_drafter(drafter, config))}
        speculation |= {"num_speculative_tokens": 5, "draft_sample_method": "probabilistic"}
        extra += ["--speculative-config", json.dumps(speculation)]
    settings |= {"MODEL_PATH": checkpoint, "EXTRA_VLLM_ARGS": shlex.join(extra)}
    share = recipe.setting("GPU_MEMORY_UTILIZATION").default
    settings["GPU_MEMORY_UTILIZATION"] = round(share * SPARK_BYTES / gpu_bytes(), 3)
    with native_server(KINDS[mod], folder, engine_environment() | settings) as server:
        yield server
