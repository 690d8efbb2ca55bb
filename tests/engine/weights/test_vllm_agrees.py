"""The real vLLM, offline, on the cache that we leave and on the overrides that we print."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from sparkserve.weights.ensure import ensure_weights
from sparkserve.weights.preflight import check_checkpoint
from sparkserve.weights.source import Weights
from tests.support.checkpoints import FIRST, SECOND, checkpoint_files, write_checkpoint
from tests.support.mock_hub import REPO, MockHub
from tests.support.quantized_configs import FP4_WITHOUT_METHOD

LLAMA = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "torch_dtype": "bfloat16"}
SECTIONS = {
    "flat": FP4_WITHOUT_METHOD,
    "nested": {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"}},
}
ENGINE = """
import json, sys
from pathlib import Path
from vllm.config import LoadConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils.config import get_config

repo, commit, attempts = json.load(sys.stdin)
loader = DefaultModelLoader(LoadConfig())
found = {
    "folder": EngineArgs(model=repo, revision=commit).model,
    "by_name": get_config(repo, False, commit).model_type,
    "shards": sorted(Path(file).name for file in loader._prepare_weights(repo, None, commit, True, None)[1]),
}
for name, (folder, overrides) in attempts.items():
    config = EngineArgs(model=folder, hf_overrides=overrides).create_model_config()
    found[name] = config.quantization
    if config.quantization:
        get_quantization_config(config.quantization).from_config(config.hf_config.quantization_config)
Path(sys.argv[1]).write_text(json.dumps(found))
"""


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """One process for all the questions, because importing vLLM is what takes the time."""
    root = tmp_path_factory.mktemp("agree")
    with MockHub() as hub:
        hub.publish({**checkpoint_files(LLAMA), "original/model.safetensors": b"left on the Hub"})
        env = {"HF_HUB_CACHE": str(root / "hub"), "HF_ENDPOINT": hub.url}
        snapshot = ensure_weights(Weights(REPO, hub.main), env)
    attempts = {}
    for name, section in SECTIONS.items():
        folder = write_checkpoint(root / name, {**LLAMA, "quantization_config": section})
        (finding,) = check_checkpoint(folder, quantizations=["modelopt"])
        attempts[f"{name} as is"] = str(folder), {}
        attempts[f"{name} overridden"] = str(folder), json.loads(shlex.split(finding.fix)[-1])
    subprocess.run(
        [sys.executable, "-c", ENGINE, root / "found.json"],
        input=json.dumps([REPO, snapshot.commit, attempts]),
        env={**os.environ, **env, "HF_HUB_OFFLINE": "1", "SPARKSERVE_MODS": "cpu-engine"},
        text=True,
        check=True,
    )
    return snapshot, json.loads((root / "found.json").read_text())


def test_vllm_finds_the_snapshot_offline_as_a_model_and_as_a_drafter(outcome):
    snapshot, found = outcome
    assert found["folder"] == str(snapshot.folder)
    assert (found["by_name"], found["shards"]) == ("llama", [FIRST, SECOND])


@pytest.mark.parametrize("name", SECTIONS)
def test_vllm_misses_the_quantization_without_our_override_and_sees_it_with_it(outcome, name):
    _, found = outcome
    assert (found[f"{name} as is"], found[f"{name} overridden"]) == (None, "modelopt_fp4")
