"""Both recipes with a packed cache in the real engine, on one rank, with graphs and the drafter."""

import json
from collections import Counter
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from sparkserve_mods.packed_kv.formats import KVARN, NVFP4, PAGE, token_bytes
from sparkserve_mods.selftest.workloads import Client
from tests.support import wide_minimax
from tests.support.gpu_engine import engine_environment, gpu_bytes
from tests.support.page_copies import COUNTS, FOLDER_VARIABLE, MISTAKE
from tests.support.serving import ROOT, native_server

RECIPES = {NVFP4: "minimax-m3-nvfp4-2x", KVARN: "minimax-m3-kvarn-2x"}
PAGES, LONG = 34, 3600
FLAT = {"temperature": 2.0, "seed": 0}
"""A random drafter is accepted often only at a temperature that flattens both distributions."""
METRICS = {
    "drafted": "vllm:spec_decode_num_draft_tokens_total",
    "accepted": "vllm:spec_decode_num_accepted_tokens_total",
    "cached": "vllm:prefix_cache_hits_total",
    "preempted": "vllm:num_preemptions_total",
}


def small_recipe(name, folder, target, drafter):
    drafting = {"method": "eagle3", "model": str(drafter), "num_speculative_tokens": 3}
    args = {
        "speculative-config": drafting | {"draft_sample_method": "probabilistic"},
        "num-gpu-blocks-override": PAGES,
        "kv-cache-memory-bytes": 2**28,
        "worker-cls": "tests.support.page_audit.Worker",
    }
    if not find_spec("flashinfer"):  # The packed engine has no Marlin or FlashAttention either.
        args |= {"linear-backend": "triton", "moe-backend": "triton", "mm-encoder-attn-backend": "TORCH_SDPA"}
    settings = {"TENSOR_PARALLEL_SIZE": 1, "MAX_NUM_SEQS": 4, "MAX_MODEL_LEN": 4096}
    settings["GPU_MEMORY_UTILIZATION"] = round(8 * 2**30 / gpu_bytes(), 3)
    recipe = {"format": 1, "extends": name, "nodes": 1, "model": {"repo": str(target)}, "drafter": None}
    recipe["needs_ptx"] = "linear-backend" not in args
    (path := folder / "small-m3.yaml").write_text(json.dumps(recipe | {"settings": settings, "args": args}))
    return path


def environment(folder):
    env = engine_environment() | {FOLDER_VARIABLE: folder, "WARM_UP_REQUESTS": 0}
    if not find_spec("cutlass"):
        env["PYTHONPATH"] += f":{ROOT}/tests/support/without_cute_dsl"
    return env


def workloads(client):
    """Page ends fall inside the generated text, where drafts are rejected."""
    yield "prefill", client.together((700, 3, 300), 4, prompt_logprobs=0)
    yield "long", [client.complete(client.prompt(LONG), 40, prompt_logprobs=0)]
    yield "drafts", [each for _ in range(3) for each in client.together((110, 235, 370, 500), 40, **FLAT)]
    # The second turn finds the page that the first completed with its very last tokens.
    turns = [client.complete(client.prompt(3 * PAGE - 30), 32, **FLAT) for _ in range(3)]
    yield "first turns", turns
    yield "second turns", [client.complete(turn.tokens + client.prompt(5), 60, **FLAT) for turn in turns]
    yield "preemption", client.together((1000,) * 4, 100, **FLAT)


@pytest.fixture(scope="module", params=list(RECIPES))
def served(request, tmp_path_factory):
    cache_type, folder, widths = request.param, tmp_path_factory.mktemp("m3"), wide_minimax.Widths()
    target = wide_minimax.write_target(folder / "target", widths, "cuda")
    drafter = wide_minimax.write_drafter(folder / "drafter", widths, "cuda")
    torch.cuda.empty_cache()
    recipe = small_recipe(RECIPES[cache_type], folder, target, drafter)
    with native_server(recipe, folder, environment(folder)) as server:
        client = Client(server.url, "none", wide_minimax.VOCAB)

        def counts():
            total = Counter({name: client.counter(metric) for name, metric in METRICS.items()})
            for layer in json.loads((folder / COUNTS).read_text()):
                total.update({name: layer[name] for name in ("compared", "wrong", "rewritten")})
            return total

        client.complete(client.prompt(5), 2)
        answers, counted, before = {}, {}, counts()
        for name, answers[name] in workloads(client):
            counted[name], before = counts() - before, counts()
            print(cache_type, name, dict(counted[name]), flush=True)
        (folder / MISTAKE).touch()
        client.together((120, 250, 120, 250), 20)
        counted["mistake"], log = counts() - before, server.log()
    print(cache_type, "mistake", dict(counted["mistake"]))
    layers, oracle = json.loads((folder / COUNTS).read_text()), wide_minimax.Oracle(target, "cuda")
    return SimpleNamespace(
        cache_type=cache_type, answers=answers, counted=counted, layers=layers, oracle=oracle, log=log
    )


def expected(served, workload, cache_type, **options):
    """The oracle's logprobs. Of a long prompt, only those for which the indexer leaves many blocks out."""
    each = [
        served.oracle.logprobs(answer.tokens, cache_type, **options)[-len(answer.logprobs) :][-1000:]
        for answer in served.answers[workload]
    ]
    return torch.cat(each)


@pytest.mark.parametrize("workload", ["prefill", "long", "drafts", "second turns", "preemption"])
def test_logprobs_match_an_oracle_that_rounds_the_cache_alike_and_no_other(served, workload):
    """A value near the middle of two codes can round either way, so the tolerance is what float32 changes."""
    logprobs = torch.tensor([each for answer in served.answers[workload] for each in answer.logprobs[-1000:]])
    right = expected(served, workload, served.cache_type)
    tolerance = (
        1.2 * (expected(served, workload, served.cache_type, dtype=torch.float32) - right).abs().mean()
    )
    [other] = RECIPES.keys() - {served.cache_type}
    mistakes = {"unrounded": expected(served, workload, None), other: expected(served, workload, other)}
    if workload == "long":
        mistakes["wrong blocks"] = expected(served, workload, served.cache_type, worst_blocks=True)
    error = (logprobs - right).abs().mean()
    planted = {name: round(float((logprobs - wrong).abs().mean()), 4) for name, wrong in mistakes.items()}
    print(f"{served.cache_type}, {workload}: {len(right)} tokens, {error:.4f} of {tolerance:.4f}; {planted}")
    assert error <= tolerance < min(planted.values())


def test_pages_stay_right_under_rejected_drafts(served):
    counted = served.counted["drafts"]
    assert 0 < counted["accepted"] < counted["drafted"] and counted["rewritten"] > 10
    assert counted["compared"] > 0 == counted["wrong"]


def test_pages_stay_right_when_another_request_takes_them(served):
    counted = served.counted["second turns"]
    assert counted["cached"] == 3 * 3 * PAGE
    assert counted["compared"] > 0 == counted["wrong"]


def test_pages_stay_right_under_preemption(served):
    counted = served.counted["preemption"]
    assert counted["preempted"] > 0
    assert counted["compared"] > 0 == counted["wrong"]


def test_only_a_page_that_keeps_a_rejected_draft_is_found_wrong(served):
    assert [name for name, counted in served.counted.items() if counted["wrong"]] == ["mistake"]


def test_every_layer_and_the_drafter_has_packed_pages_graphs_and_a_self_test(served):
    each = PAGE * token_bytes(served.cache_type, 128)
    pages = [(layer["heads"], layer["page_bytes"]) for layer in served.layers]
    assert pages == [(heads, heads * each) for heads in (4, 4, 4, 64)]
    assert served.log.count("kernels agree with the reference") == 3
    assert "Graph capturing finished" in served.log
