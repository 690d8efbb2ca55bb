"""The steps of a self-test. `sparkserve entrypoint --selftest` runs this, with the plan in a variable."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import transformers

from sparkserve.base.files import require_space
from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.base.paths import state_root
from sparkserve.container.lock_drift import read_build_info
from sparkserve.flags.values import size
from sparkserve.plan.launch import flag_value, json_flag
from sparkserve.plan.sizes import SPECULATION
from sparkserve.protocol.selftest import SelftestResult, write_result
from sparkserve.protocol.spec import SPEC_VARIABLE, NodeSpec
from sparkserve.recipes.mods import selftest_mod
from sparkserve_mods.lean.levers import SCOPE_VARIABLE, read_levers
from sparkserve_mods.selftest.checkpoint import random_checkpoint
from sparkserve_mods.selftest.configs import (
    KINDS,
    Config,
    drafter_config,
    has_drafter,
    shallow_config,
    tiny_config,
)
from sparkserve_mods.selftest.drafter import Draft
from sparkserve_mods.selftest.judge import judge
from sparkserve_mods.selftest.lean import as_served
from sparkserve_mods.selftest.server import serving
from sparkserve_mods.selftest.workloads import (
    DRAFTS_VARIABLE,
    Client,
    long_prompt,
    prefill,
    run_workloads,
    two_images,
)

SIZES_VARIABLE = "SPARKSERVE_SELFTEST_SIZES"
"""Keys of config.json to change, as JSON: for a GPU that lacks the memory for the real sizes."""
FOLDER_VARIABLE = "SPARKSERVE_SELFTEST_FOLDER"
"""Where to write the random checkpoint, if the compile cache's disk is small or slow."""

_DRAFTER_SEED = 1
_RECORDING = {"--worker-cls": "sparkserve_mods.selftest.worker.RecordingWorker"}
_SHORTEST_CONTEXT = 1024


def selftest(order: NodeSpec, scratch: Path, result: SelftestResult) -> None:
    """Fill `result` as far as the steps get. Raises `Refusal` if one of them fails."""
    on_gpu = order.recipe.device == "gpu"
    config, device = _config(order), "cuda" if on_gpu else "cpu"
    if on_gpu and not torch.cuda.is_available():
        raise refuse("no-gpu", "PyTorch finds no GPU", "`sparkserve doctor` checks the driver.")
    result.device = torch.cuda.get_device_name() if on_gpu else "CPU"
    result.model = f"{config['num_hidden_layers']} random layers, {config['hidden_size']} wide"
    if SIZES_VARIABLE in os.environ:
        result.model += f", with {os.environ[SIZES_VARIABLE]}"

    _say(f"Writing a checkpoint of {result.model}.")
    files, speculation = scratch / "files", json_flag(order.argv, SPECULATION)
    _write_checkpoint(config, device, files / "checkpoint")
    drafting = _samples_drafts(speculation)
    flags, env = (dict(_RECORDING), {DRAFTS_VARIABLE: str(scratch)}) if drafting else ({}, {})
    if separate := speculation.get("method") == "dspark" and not has_drafter(config):
        _write_checkpoint(drafter_config(config), device, files / "drafter", _DRAFTER_SEED)
        flags[SPECULATION] = json.dumps(speculation | {"model": str(files / "drafter"), "revision": None})
    torch.cuda.empty_cache()

    env[SCOPE_VARIABLE] = "all"  # or the weights would depend on how the requests fall into batches
    with serving(order, files / "checkpoint", state_root() / order.name / "selftest", flags, env) as server:
        result.boot_seconds = server.state.times
        for shard in files.glob("*/*.safetensors"):
            shard.unlink()
        client = Client(server.url, server.key, config["vocab_size"])
        if client.context < _SHORTEST_CONTEXT:
            message = f"the context of {client.context} tokens is too short for the self-test's prompts"
            raise refuse("selftest-context", message, f"Pass -e MAX_MODEL_LEN={_SHORTEST_CONTEXT}, or more.")
        chunk = size(flag_value(order.argv, "--max-num-batched-tokens") or str(client.context))
        if on_gpu:
            workloads = run_workloads(client, chunk, "--no-enable-prefix-caching" not in order.argv, drafting)
            workloads += [two_images(client)] if _takes_two_images(config, order.argv) else []
        else:  # where each step decodes all the experts anew
            workloads = [prefill(client), long_prompt(client, chunk, 2)]
    result.slowest_request_seconds = max(answer.seconds for each in workloads for answer in each.answers)

    _say("Computing the same tokens with Transformers, in float32.")
    drafts = [Draft(**torch.load(path)) for path in sorted(scratch.glob("*.pt"))]
    checkpoint = random_checkpoint(config, device, to_save=False)
    if separate:
        drafter = random_checkpoint(drafter_config(config), device, _DRAFTER_SEED, to_save=False)
        checkpoint = checkpoint.with_drafter(drafter)
    result.checks = list(judge(as_served(checkpoint, read_levers(os.environ)), workloads, drafts))


def _config(order: NodeSpec) -> Config:
    kind = KINDS.get(order.recipe.model.repo) or selftest_mod(order.name, order.recipe)
    config = shallow_config(kind) if order.recipe.device == "gpu" else tiny_config(kind)
    try:
        return (
            config
            | json_flag(order.argv, "--hf-overrides")
            | json.loads(os.environ.get(SIZES_VARIABLE, "{}"))
        )
    except (ValueError, TypeError):
        fix = """Write keys of config.json, as in '{"n_routed_experts": 16}'."""
        raise refuse("bad-json", f"{SIZES_VARIABLE} is not a JSON object", fix) from None


def _write_checkpoint(config: Config, device: str, folder: Path, seed: int = 0) -> None:
    checkpoint = random_checkpoint(config, device, seed)
    folder.mkdir(parents=True)
    require_space(folder, checkpoint.size, "the random checkpoint", "Free some space on that disk.")
    checkpoint.save(folder)


def _samples_drafts(speculation: Mapping[str, object]) -> bool:
    """Whether a DSpark drafter runs, and keeps its logits."""
    return (speculation.get("method"), speculation.get("draft_sample_method")) == ("dspark", "probabilistic")


def _takes_two_images(config: Config, argv: Sequence[str]) -> bool:
    limit = json_flag(argv, "--limit-mm-per-prompt").get("image")
    return "vision_n_layers" in config and "--language-model-only" not in argv and limit not in (0, 1)


def _say(text: str) -> None:
    print(f"selftest: {text}", file=sys.stderr, flush=True)


def main(compile_cache: Path) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    transformers.utils.logging.disable_progress_bar()
    order = NodeSpec.decode(os.environ[SPEC_VARIABLE])
    result = SelftestResult(
        recipe=order.name, fingerprint=read_build_info().fingerprint, started_at=time.time()
    )
    findings: Sequence[Finding] = ()
    parent = Path(os.environ.get(FOLDER_VARIABLE, compile_cache))
    parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="selftest-", dir=parent) as scratch:
            selftest(order, Path(scratch), result)
    except Refusal as refusal:
        findings = refusal.findings
    except torch.OutOfMemoryError as problem:
        message = f"the self-test ran out of memory: {str(problem).partition('. ')[0]}"
        findings = [
            error("selftest-memory", message, "Stop other models (`sparkserve stop`), then try again.")
        ]
    except KeyboardInterrupt:
        return 130
    result.findings = list(findings)
    write_result(state_root() / order.name, result)
    return 0 if result.passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
