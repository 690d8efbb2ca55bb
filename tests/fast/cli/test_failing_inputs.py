"""Each input that was made from an owner's public report, through the command that the owner would type."""

import os
from pathlib import Path

import pytest

from sparkserve.cli.main import main
from tests.support.checkpoints import write_checkpoint

INPUTS = Path(__file__).parents[2] / "data/failing-inputs"
EXPLAIN = "logs --explain {}/vllm.log"
SETTINGS = "check qwen3-4b --config {}/settings.env"
RECIPE = "check {}/recipe.yaml"
THREE_NODES = "run deepseek-v4-flash-2x --dry-run --config {}/settings.env -n 192.0.2.1,192.0.2.2,192.0.2.3"

# The command, its exit status, and what it prints, separated by |. After a ! comes what it must not print.
CASES = {
    "abort-with-cuda-error": (EXPLAIN, 0, "[gpu-fault]|illegal memory access|!engine-died"),
    "request-error-then-crash": (EXPLAIN, 0, "[gpu-fault]|illegal instruction|!context length"),
    "config-validation": (EXPLAIN, 0, "[model-too-new]|`gemma4`|newer vLLM or Transformers"),
    "ninja-output": (EXPLAIN, 0, "[kernel-build-failed]|fatal error: curand_kernel.h: No such file"),
    "bare-timeout": (EXPLAIN, 0, "a worker stalled|sample_tokens|memory pressure|other ranks' logs"),
    "zmq-port": (EXPLAIN, 0, "[internal-port-in-use]|192.0.2.11:40123|not the API's port|!another PORT"),
    "stale-checkpoint": (EXPLAIN, 0, "[quantization-undetected]|download them again|--hf-overrides"),
    "gpu-fault": (EXPLAIN, 0, "[gpu-fault]|--moe-backend|--linear-backend|no drafter|--enforce-eager|Xid"),
    "stalled-boot": (EXPLAIN, 0, "error: the log ends with a worker|6 min|compiling or stuck"),
    "only-the-echo": (EXPLAIN, 0, "[engine-died]|the boot failed|no error"),
    "poisoned-compile-cache": (EXPLAIN, 0, "Expected tensors|docker volume rm sparkserve-compile-cache"),
    "kernel-log-gpu-memory": (EXPLAIN, 0, "warning: the GPU driver|error: the driver reported|Xid 31"),
    "launcher-prefix": (EXPLAIN, 0, "[library-mismatch]|ImportError: libcudart.so.12"),
    "own-rank-prefix": (EXPLAIN, 0, "[gpu-fault]|illegal instruction"),
    "removed-fp4-variable": (SETTINGS, 0, "removed it|--moe-backend marlin|--linear-backend marlin|!INT4"),
    "fp4-is-not-mxfp4": (RECIPE, 1, "Remove the flag|modelopt_fp4|!mxfp4?"),
    "fork-backend": (RECIPE, 0, "a fork of vLLM supplies it|!XPU"),
    "home-in-env": ("check qwen3-4b --config {}/after.env", 1, "Write HF_HOME=~/.cache/huggingface"),
    "vllm-port": (SETTINGS, 0, "Write PORT=8888|Write BIND_ADDRESS=0.0.0.0|!Remove it"),
    "volumes-key": (RECIPE, 1, "-v /data/my-model:/model:ro|MODEL_PATH"),
    "three-way-split": (THREE_NODES, 1, "64 attention heads|3 ranks|one of 1, 2, 4, 8"),
    "missing-template": (SETTINGS, 1, "/no/such/chat.jinja, which does not exist"),
    "cache-folder-as-model": ("check qwen3-4b -e MODEL_PATH={}/models--example--model", 1, "/snapshots/abc"),
    "generic-gpu-name": ("doctor --no-load", 0, "[page-cache]|!not-a-spark"),
    "mod-from-eugr": (RECIPE, 1, "eugr/spark-vllm-docker|MODS_PATH"),
}


@pytest.mark.parametrize("case", sorted(folder.name for folder in INPUTS.iterdir()))
def test_the_command_gives_the_true_cause_and_a_way_on(case, capsys, monkeypatch, tmp_path):
    command, status, phrases = CASES[case]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", f"{INPUTS / case / 'bin'}:{os.environ['PATH']}")
    ended = main([word.format(INPUTS / case) for word in command.split()])
    printed = "".join(capsys.readouterr())
    wrong = [
        each for each in phrases.split("|") if (each.removeprefix("!") in printed) == each.startswith("!")
    ]
    assert (ended, wrong) == (status, []), printed


@pytest.mark.parametrize("command", ["check", "run --dry-run"])
def test_a_shard_that_is_cut_short_is_found_before_a_start(home, capsys, command):
    model = write_checkpoint(home / "model")
    (home / "mine.yaml").write_text(f"format: 1\nmodel: {{repo: {model}}}\n")
    assert main([*command.split(), f"{home}/mine.yaml"]) == 0
    shard = next(model.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert main([*command.split(), f"{home}/mine.yaml"]) == 1
    assert "[checkpoint-damaged]" in capsys.readouterr().err


def test_doctor_refuses_the_cache_that_a_start_would(capsys, monkeypatch):
    monkeypatch.setenv("PATH", f"{INPUTS}/generic-gpu-name/bin:{os.environ['PATH']}")
    assert main(["doctor", "--no-load", "--config", f"{INPUTS}/home-in-env/after.env"]) == 1
    assert "Write HF_HOME=~/.cache/huggingface" in capsys.readouterr().err
