"""A small Llama with each packed cache in the real engine, with vLLM's own choice of compiling and graphs."""

import json

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from sparkserve_mods.packed_kv.formats import CACHE_TYPES
from sparkserve_mods.selftest.tokenizer import save_tokenizer
from sparkserve_mods.selftest.workloads import Client
from tests.support import rounded_attention
from tests.support.gpu_engine import engine_environment, gpu_bytes
from tests.support.serving import native_server

VOCABULARY = 512


def write_llama(folder):
    """One layer, with SmolLM2's heads: three share a key of 64 values."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 256, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.06, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    save_tokenizer(folder, VOCABULARY)


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_ordinary_attention_matches_transformers_with_the_same_rounding(cache_type, tmp_path):
    write_llama(folder := tmp_path / "llama")
    args = {"attention-backend": "PACKED_KV", "kv-cache-dtype": cache_type, "kv-cache-memory-bytes": 2**24}
    settings = {"MAX_NUM_SEQS": 4, "MAX_MODEL_LEN": 2048, "MAX_NUM_BATCHED_TOKENS": 300}
    settings["GPU_MEMORY_UTILIZATION"] = round(2 * 2**30 / gpu_bytes(), 3)
    recipe = {"format": 1, "model": {"repo": str(folder)}, "mods": ["packed-kv"], "needs_ptx": False}
    (path := tmp_path / "llama.yaml").write_text(json.dumps(recipe | {"settings": settings, "args": args}))
    with native_server(path, tmp_path, engine_environment() | {"WARM_UP_REQUESTS": 0}) as server:
        client = Client(server.url, "none", VOCABULARY)
        answers = client.together((1000, 120, 250, 3, 600, 380), 40, prompt_logprobs=0, temperature=1, seed=0)
        assert "Graph capturing finished" in server.log()

    options = {"dtype": torch.bfloat16, "attn_implementation": rounded_attention.NAME}
    model = LlamaForCausalLM.from_pretrained(folder, **options).cuda()

    def error(rounding):
        differences = [
            rounded_attention.log_probabilities(model, each.tokens[:-1], rounding).cpu()[
                range(len(each.logprobs)), each.tokens[1:]
            ]
            - torch.tensor(each.logprobs)
            for each in answers
        ]
        return float(torch.cat(differences).abs().mean())

    alike, unrounded = error(cache_type), error(torch.bfloat16)
    print(f"{cache_type}: {alike:.4f} from the same rounding, {unrounded:.4f} from none")
    assert alike < unrounded * 2 / 3  # bfloat16 alone tips enough codes to give 0.4 with nvfp4
