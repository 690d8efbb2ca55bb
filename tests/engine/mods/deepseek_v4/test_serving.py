"""A tiny checkpoint of each format, served through the entrypoint by the real vLLM on the CPU."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import requests
import torch

from tests.support.deepseek_configs import MODS, cpu_recipe
from tests.support.deepseek_oracle import TOLERANCE, errors, load_oracle, random_prompts, served_logprobs
from tests.support.serving import native_server
from tests.support.tiny_deepseek import generate

NEW_TOKENS = 6


@pytest.fixture(scope="module", params=MODS)
def tiny(request, tmp_path_factory):
    folder, checkpoint = tmp_path_factory.mktemp(request.param), generate(request.param)
    with native_server(cpu_recipe(request.param, checkpoint.save(folder / "checkpoint")), folder) as server:
        served = served_logprobs(server.url, random_prompts(), NEW_TOKENS)
        yield SimpleNamespace(
            url=server.url, served=served, oracle=load_oracle(checkpoint, folder / "oracle")
        )


def test_logprobs_match_transformers(tiny):
    found = errors(tiny.oracle, tiny.served)
    everywhere, decoded = torch.cat(found), torch.cat([error[1 - NEW_TOKENS :] for error in found])
    print(f"mean error {everywhere.mean():.3f}, median in decode steps {decoded.median():.3f}")
    assert everywhere.mean() < TOLERANCE
    assert decoded.median() < TOLERANCE


def swap_gate_and_up(layer):
    weight = layer.mlp.experts.gate_up_proj
    weight.copy_(weight.roll(weight.shape[1] // 2, 1))


MISTAKES = {
    "gate and up swapped": swap_gate_and_up,
    "norm skipped": lambda layer: layer.post_attention_layernorm.weight.fill_(1),
    "experts shifted by one": lambda layer: layer.mlp.experts.down_proj.copy_(
        layer.mlp.experts.down_proj.roll(1, 0)
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_any_one_layer_breaks_the_tolerance(tiny, mistake):
    for number in range(tiny.oracle.config.num_hidden_layers):
        wrong = deepcopy(tiny.oracle)
        with torch.no_grad():
            MISTAKES[mistake](wrong.model.layers[number])
        error = torch.cat(errors(wrong, tiny.served)).mean()
        print(f"{mistake} in layer {number}: mean error {error:.3f}")
        assert error > TOLERANCE


@pytest.mark.parametrize(
    ("choice", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "none"}, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_request_can_overrule_the_default_thinking(tiny, choice, thinks):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **choice}
    body |= {"return_token_ids": True}
    reply = requests.post(f"{tiny.url}/v1/chat/completions", json=body, timeout=600).json()
    last = {"model": "tiny", "tokens": reply["prompt_token_ids"][-1:]}
    marker = requests.post(f"{tiny.url}/detokenize", json=last, timeout=60).json()["prompt"]
    assert marker == ("<think>" if thinks else "</think>")
