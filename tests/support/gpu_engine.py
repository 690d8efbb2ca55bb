"""The real engine on this machine's GPU: its environment, and the whole model with random weights."""

import os
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from tests.support.deepseek_configs import RECIPES, real_config
from tests.support.deepseek_headers import expected_headers, write_hollow
from tests.support.serving import ROOT, native_server
from tests.support.tiny_deepseek import save_tokenizer

SPARK_BYTES = 127_600_524 << 10
"""A Spark's MemTotal."""
SHARES = {"exl3": 0.85, "hybrid-iq2": 0.86}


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
    settings |= {"MODEL_PATH": checkpoint, "EXTRA_VLLM_ARGS": " ".join(extra)}
    settings["GPU_MEMORY_UTILIZATION"] = round(SHARES[mod] * SPARK_BYTES / gpu_bytes(), 3)
    with native_server(RECIPES[mod], folder, engine_environment() | settings) as server:
        yield server
