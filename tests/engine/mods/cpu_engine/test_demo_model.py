"""The demo model on the CPU engine against Transformers."""

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sparkserve.base.paths import project_root
from sparkserve.recipes.catalogue import find_recipe, load_recipe

# The second prompt fills more than one block of the cache.
PROMPTS = ["The capital of France is", "Rivers run down to the sea, and the sea is never full. " * 12 + "Why"]
NEW_TOKENS = 12

torch.set_num_threads(1)  # Several are slower on a busy machine.


def complete(url, **body):
    [model] = requests.get(f"{url}/v1/models", timeout=60).json()["data"]
    body = {"model": model["id"], "max_tokens": NEW_TOKENS, "return_token_ids": True, **body}
    reply = requests.post(f"{url}/v1/completions", json=body, timeout=600)
    assert reply.ok, reply.text
    return reply.json()["choices"]


@torch.no_grad()
def test_greedy_tokens_and_logprobs_equal_transformers(demo_server):
    choices = complete(demo_server, prompt=PROMPTS, temperature=0, logprobs=0, ignore_eos=True)
    weights = load_recipe(find_recipe("demo", project_root())).recipe.model
    source = {"revision": weights.revision, "local_files_only": True}
    tokenizer = AutoTokenizer.from_pretrained(weights.repo, **source)
    model = AutoModelForCausalLM.from_pretrained(weights.repo, dtype=torch.float32, **source)
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt) + choice["token_ids"]])
        best = model(ids).logits[0, -NEW_TOKENS - 1 : -1].log_softmax(-1).max(-1)
        assert choice["token_ids"] == best.indices.tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_sampling_options_take_effect(demo_server):
    def tokens(**options):
        return complete(demo_server, prompt="Once upon a time", **options)[0]["token_ids"]

    greedy = tokens(temperature=0)
    assert tokens(temperature=2, seed=1) == tokens(temperature=2, seed=1) != greedy
    assert tokens(temperature=2, top_k=1) == tokens(temperature=2, top_p=1e-6) == greedy
    assert tokens(temperature=0, logit_bias={"1000": 100}) == [1000] * NEW_TOKENS
