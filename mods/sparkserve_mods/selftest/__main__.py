"""The steps of a self-test. `sparkserve entrypoint --selftest` runs this, with the plan in a variable."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from sparkserve.base.files import require_space
from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.base.paths import state_root
from sparkserve.container.lock_drift import read_build_info
from sparkserve.flags.values import size
from sparkserve.plan.launch import flag_value
from sparkserve.protocol.selftest import SelftestResult, write_result
from sparkserve.protocol.spec import SPEC_VARIABLE, NodeSpec
from sparkserve.recipes.mods import selftest_mod
from sparkserve_mods.selftest.checkpoint import random_checkpoint
from sparkserve_mods.selftest.configs import Config, shallow_config, tiny_config
from sparkserve_mods.selftest.drafter import Draft
from sparkserve_mods.selftest.judge import judge
from sparkserve_mods.selftest.server import serving
from sparkserve_mods.selftest.workloads import DRAFTS_VARIABLE, Client, long_prompt, prefill, run_workloads

_RECORDING = {"--worker-cls": "sparkserve_mods.selftest.worker.RecordingWorker"}
_SHORTEST_CONTEXT = 1024


def selftest(order: NodeSpec, scratch: Path, result: SelftestResult) -> None:
    """Fill `result` as far as the steps get. Raises `Refusal` if one of them fails."""
    mod, on_gpu = selftest_mod(order.name, order.recipe), order.recipe.device == "gpu"
    config, device = (shallow_config(mod), "cuda") if on_gpu else (tiny_config(mod), "cpu")
    if on_gpu and not torch.cuda.is_available():
        raise refuse("no-gpu", "PyTorch finds no GPU", "`sparkserve doctor` checks the driver.")
    result.device = torch.cuda.get_device_name() if on_gpu else "CPU"
    result.model = f"{config['num_hidden_layers']} random layers, {config['hidden_size']} wide"

    _say(f"Writing a checkpoint of {result.model}.")
    _write_checkpoint(config, device, scratch / "checkpoint")
    torch.cuda.empty_cache()

    drafting = _samples_drafts(order.argv)
    flags, env = (_RECORDING, {DRAFTS_VARIABLE: str(scratch)}) if drafting else ({}, {})
    with serving(order, scratch / "checkpoint", state_root() / order.name / "selftest", flags, env) as server:
        result.boot_seconds = server.state.times
        client = Client(server.url, server.key, config["vocab_size"])
        if client.context < _SHORTEST_CONTEXT:
            message = f"the context of {client.context} tokens is too short for the self-test's prompts"
            raise refuse("selftest-context", message, f"Pass -e MAX_MODEL_LEN={_SHORTEST_CONTEXT}, or more.")
        chunk = size(flag_value(order.argv, "--max-num-batched-tokens") or str(client.context))
        if on_gpu:
            workloads = run_workloads(client, chunk, "--no-enable-prefix-caching" not in order.argv, drafting)
        else:  # where each step decodes all the experts anew
            workloads = [prefill(client), long_prompt(client, chunk, 2)]
    result.slowest_request_seconds = max(answer.seconds for each in workloads for answer in each.answers)

    _say("Computing the same tokens with Transformers, in float32.")
    drafts = [Draft(**torch.load(path)) for path in sorted(scratch.glob("*.pt"))]
    result.checks = list(judge(random_checkpoint(config, device), workloads, drafts))


def _write_checkpoint(config: Config, device: str, folder: Path) -> None:
    checkpoint = random_checkpoint(config, device)
    require_space(folder.parent, checkpoint.size, "the random checkpoint", "Free some space on that disk.")
    checkpoint.save(folder)


def _samples_drafts(argv: Sequence[str]) -> bool:
    """Whether the checkpoint's own drafter runs, and keeps its logits."""
    speculation = json.loads(flag_value(argv, "--speculative-config") or "{}")
    return (speculation.get("method"), speculation.get("draft_sample_method")) == ("dspark", "probabilistic")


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
    compile_cache.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="selftest-", dir=compile_cache) as scratch:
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
