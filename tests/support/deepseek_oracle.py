"""Transformers' DeepSeek V4 on a tiny checkpoint's dequantized weights."""

import json

import requests
import torch
from safetensors.torch import save_file
from transformers import DeepseekV4ForCausalLM

from tests.support.tiny_deepseek import dequantized

TOLERANCE = 0.1
"""Mean absolute logprob error, in nats. vLLM works in bfloat16 over an FP8 cache, the oracle in float32."""

# Threads that wait for each other make these small products ten times slower on a busy machine.
torch.set_num_threads(1)


def load_oracle(checkpoint, folder):
    """Transformers maps DeepSeek's names itself, so no table of ours stands between the two models."""
    folder.mkdir(parents=True)
    quantized = ("quantization_config", "expert_dtype", "torch_dtype")
    config = {key: value for key, value in checkpoint.config.items() if key not in quantized}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(dequantized(checkpoint), folder / "model.safetensors")
    model, report = DeepseekV4ForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """The log-probability of each token but the first."""
    ids = torch.tensor(tokens)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def served_logprobs(url, prompts, new_tokens):
    """Each prompt with its greedy continuation, and the server's logprobs of all tokens but the first."""
    [model] = requests.get(f"{url}/v1/models", timeout=60).json()["data"]
    body = {"model": model["id"], "prompt": prompts, "max_tokens": new_tokens, "temperature": 0}
    body |= {"prompt_logprobs": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    reply = requests.post(f"{url}/v1/completions", json=body, timeout=600)
    assert reply.ok, reply.text
    served = []
    for prompt, choice in zip(prompts, reply.json()["choices"], strict=True):
        scored = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        logprobs = [entry[str(token)]["logprob"] for token, entry in scored]
        served.append(
            (prompt + choice["token_ids"], torch.tensor(logprobs + choice["logprobs"]["token_logprobs"]))
        )
    return served


def errors(model, served):
    """For each sequence, how far each of its logprobs is from the model's."""
    return [(logprobs - oracle_logprobs(model, tokens)).abs() for tokens, logprobs in served]


def random_prompts():
    """Past the window and two long compressions; shorter than one short compression; about to cross 128."""
    random = torch.Generator().manual_seed(0)
    return [torch.randint(512, (length,), generator=random).tolist() for length in (300, 3, 125)]
