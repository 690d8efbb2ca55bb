"""The quantized DeepSeek-V4-Flash recipes in the real engine, through our entrypoint and supervisor."""

import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sparkserve.probe.markdown import selftest_markdown
from sparkserve.protocol.selftest import read_result
from sparkserve.protocol.state import read_state
from sparkserve_mods.selftest.__main__ import SIZES_VARIABLE
from sparkserve_mods.selftest.workloads import Client, run_workloads
from tests.support.deepseek_configs import KINDS, VISION, real_config
from tests.support.gpu_engine import SPARK_BYTES, engine_environment, gpu_bytes, whole_model
from tests.support.serving import clean_environment

LONGEST_WAIT = 5
"""Seconds. No request of the four layers needs nearly as long, unless it waits for a compiler."""
LATE_COMPILE = r".* during inference: .*"
SMALL_CACHE = {"MAX_MODEL_LEN": 16384, "EXTRA_VLLM_ARGS": "--kv-cache-memory-bytes=1G"}
"""So that several of these can share a GPU. The whole models have the recipes' own."""
FEW_EXPERTS = {SIZES_VARIABLE: os.getenv(SIZES_VARIABLE, '{"n_routed_experts": 16}')}
CASES = {kind: (kind, {}) for kind in KINDS}
CASES |= {f"dense-{bits}-bits": ("exl3", {"DENSE_BITS": bits, **FEW_EXPERTS}) for bits in (6, 4)}


@pytest.fixture(scope="module", params=CASES)
def four_layers(request, tmp_path_factory):
    """The self-test, as `sparkserve selftest` starts it in the container."""
    (kind, settings), folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    env = clean_environment(SPARKSERVE_STATE=folder, **SMALL_CACHE, **settings, **engine_environment())
    env["OMP_NUM_THREADS"] = "1"  # on a busy machine, threads that wait for each other make a load crawl
    command = [sys.executable, "-P", "-m", "sparkserve", "entrypoint", "--selftest", KINDS[kind]]
    with (folder / "selftest.log").open("w") as output:
        subprocess.run(command, env=env, cwd=folder, stdout=output, stderr=output)
    result, log = read_result(folder / KINDS[kind]), (folder / "selftest.log").read_text(errors="replace")
    assert result and result.checks, log[-6000:]
    print(selftest_markdown(result), result.boot_seconds, *re.findall(LATE_COMPILE, log), sep="\n")
    return SimpleNamespace(kind=kind, settings=settings, result=result, log=log)


def test_four_layers_match_the_oracle_and_a_planted_mistake_does_not(four_layers):
    for check in four_layers.result.checks:
        assert check.error <= check.tolerance < check.planted_error, check
    assert four_layers.result.passed


def test_four_layers_cover_long_prompts_prefix_hits_and_drafts(four_layers):
    checks = {check.name: check for check in four_layers.result.checks}
    assert checks["prefill"].tokens == 443
    assert checks["4,296 tokens in 2 chunks"].tokens == 260
    assert checks["shared prefix"].counted[1] >= 512
    assert checks["six at once"].counted[1] > 30
    assert checks["the drafter's logits"].tokens >= 25
    assert ("two images" in checks) == (four_layers.kind == VISION)


def test_four_layers_run_our_loader_our_kernels_and_graphs(four_layers):
    assert len(re.findall(r"Checked and loaded all \d+", four_layers.log)) == 2
    assert "no use for" not in four_layers.log
    rounded = re.findall(r"DENSE_BITS=(\d) rounds the attention", four_layers.log)
    assert {int(bits) for bits in rounded} == {four_layers.settings.get("DENSE_BITS", 8)} - {8}
    assert "The MoE kernels agree with the reference" in four_layers.log
    assert "Graph capturing finished" in four_layers.log


def test_four_layers_compile_before_the_load_and_not_after_ready(four_layers):
    assert "precompile-failed" not in four_layers.log
    assert four_layers.result.slowest_request_seconds < LONGEST_WAIT


@pytest.mark.parametrize("mod", KINDS)
def test_the_whole_model_starts_and_decodes_in_a_sparks_memory(mod, tmp_path):
    if gpu_bytes() < 0.99 * SPARK_BYTES:
        pytest.skip("this GPU has less memory than a Spark")
    with whole_model(mod, tmp_path) as server:
        clients = [Client(server.url, "none", real_config(mod)["vocab_size"]) for _ in range(2)]
        workloads, again = (run_workloads(client, 4096, True, drafts=True) for client in clients)
        times, log = read_state(server.folder).times, server.log()

    answers, repeats = ([answer for each in done for answer in each.answers] for done in (workloads, again))
    wait = max(first.seconds - second.seconds for first, second in zip(answers, repeats, strict=True))
    facts = re.findall(rf"Model loading took.*|.*KV cache size.*|Compiled the kernels.*|{LATE_COMPILE}", log)
    print(f"{mod}: boot {sum(times.values()):.0f} s {times}, longest wait {wait:.1f} s", *facts, sep="\n")
    assert all(math.isfinite(value) and value <= 0 for answer in answers for value in answer.logprobs)
    assert all(workload.counted[1] for workload in workloads if workload.counted)
    assert "Graph capturing finished" in log and "precompile-failed" not in log
    assert wait < LONGEST_WAIT
