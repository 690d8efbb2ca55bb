"""The shipped recipes as the benchmark runs them, each in a process of its own."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.step.results import Group, Step
from sparkserve.base.paths import cache_root
from sparkserve.container.caches import cache_variables
from sparkserve.container.lock_drift import read_build_info
from sparkserve.container.precompile import precompile
from sparkserve_mods.selftest.checkpoint import save_tokenizer
from tests.support.deepseek_configs import RECIPES, real_config
from tests.support.gpu_engine import engine_environment
from tests.support.simulated_spark import recipe_node

_CACHE_BYTES = 4 << 30
_SHARED_MODEL_BYTES = 8 << 30


@dataclass(frozen=True)
class Configuration:
    mod: str
    settings: dict[str, object]
    baseline: str | None = None


CONFIGURATIONS = {
    "k2-off": Configuration("exl3", {"LEAN_STEP": "false"}),
    "k2": Configuration("exl3", {}, "k2-off"),
    "k2-6": Configuration("exl3", {"DENSE_BITS": 6}, "k2-off"),
    "k2-4": Configuration("exl3", {"DENSE_BITS": 4}, "k2-off"),
    "hybrid-off": Configuration("hybrid-iq2", {"DSPARK_TOKENS": 0, "LEAN_STEP": "false"}),
    "hybrid": Configuration("hybrid-iq2", {"DSPARK_TOKENS": 0}, "hybrid-off"),
}


class EngineFailed(Exception):
    pass


class Process:
    """A configuration's engine, which starts at once and measures when it is told to."""

    def __init__(self, name: str, folder: Path, share: bool) -> None:
        self._name, self._folder, self._log = name, folder, folder / "engine.log"
        argv, env = command(CONFIGURATIONS[name], folder, share)
        for finding in precompile(argv, folder, env, lambda text: print(text, file=sys.stderr)):
            print(finding, file=sys.stderr)
        with self._log.open("w") as log:
            words = [sys.executable, "-m", "benchmarks.step.engine", name, folder, *argv]
            self._process = subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def await_ready(self) -> None:
        while not (self._folder / "ready").exists() and self._process.poll() is None:
            time.sleep(0.2)

    def measure(self) -> Step:
        self._process.communicate(b"\n")
        if not (result := self._folder / "step.json").exists():
            raise EngineFailed(f"{self._name} failed. Its log ends:\n{self._log.read_text()[-4000:]}")
        return read_step(json.loads(result.read_text()))


def read_step(fields: dict) -> Step:
    return Step(**fields | {"groups": [Group(**group) for group in fields["groups"]]})


def command(configuration: Configuration, folder: Path, share: bool) -> tuple[list[str], dict[str, str]]:
    """Plan the recipe for random weights, whose configuration is written into `folder`."""
    config = real_config(configuration.mod)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, config["vocab_size"])
    settings = {
        "MODEL_PATH": folder,
        "MAX_MODEL_LEN": 16384,
        "ADAPTIVE_DRAFT": "false",  # a random drafter is refused, so its drafts would shrink
        "EXTRA_VLLM_ARGS": "--load-format=dummy --worker-cls=benchmarks.step.model.Worker "
        f"--kv-cache-memory-bytes={_CACHE_BYTES}",
    }
    if share:
        total = torch.cuda.get_device_properties(0).total_memory
        settings["GPU_MEMORY_UTILIZATION"] = round(_SHARED_MODEL_BYTES / total, 2)
    node = recipe_node(RECIPES[configuration.mod], folder, **settings | configuration.settings)
    env = (
        os.environ | engine_environment() | node.env | ({"SPARKSERVE_BENCHMARK_SHARE": "1"} if share else {})
    )
    env |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    return list(node.argv), env | cache_variables(cache_root() / "compile", read_build_info().cache_key, env)
