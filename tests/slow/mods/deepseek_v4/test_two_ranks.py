"""The tiny checkpoints split over two ranks of the real vLLM, on one machine's CPU."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.deepseek_configs import MODS
from tests.support.deepseek_oracle import TOLERANCE, errors, load_oracle, random_prompts
from tests.support.tiny_deepseek import generate

# The entrypoint gives each node one rank, so this drives the engine directly.
ENGINE = """
import sys, torch
from vllm import LLM, SamplingParams

checkpoint, exchange = sys.argv[1:]
sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 1 << 28, "tensor_parallel_size": 2}
engine = LLM(checkpoint, enforce_eager=True, **sizes)
prompts = torch.load(exchange)
greedy = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0)
served = []
for prompt, result in zip(prompts, engine.generate([{"prompt_token_ids": ids} for ids in prompts], greedy)):
    tokens = [*prompt, *result.outputs[0].token_ids]
    steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    served.append((tokens, torch.tensor([step[token].logprob for step, token in zip(steps, tokens[1:])])))
torch.save(served, exchange)
"""


@pytest.mark.parametrize("mod", MODS)
def test_tensor_parallel_logprobs_match_transformers(tmp_path, mod):
    checkpoint, exchange = generate(mod), tmp_path / "exchange.pt"
    torch.save(random_prompts(), exchange)
    env = os.environ | {
        "SPARKSERVE_MODS": f"cpu-engine,{mod}",
        "VLLM_NO_USAGE_STATS": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-c", ENGINE, checkpoint.save(tmp_path / "checkpoint"), exchange]
    subprocess.run(command, env=env, check=True, timeout=1200)

    error = torch.cat(errors(load_oracle(checkpoint, tmp_path / "oracle"), torch.load(exchange))).mean()
    print(f"mean error {error:.3f}")
    assert error < TOLERANCE
