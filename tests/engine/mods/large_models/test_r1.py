"""The R1 recipe's layers as vLLM builds them, from a tiny config with the checkpoint's RoPE and heads."""

import json

import pytest
import torch

from sparkserve.recipes.catalogue import find_recipe, load_recipe
from tests.support.big_models import as_rank, attention_builders, configure
from tests.support.quantized_configs import FP4_WITHOUT_METHOD
from tests.support.simulated_spark import recipe_argv
from tests.support.tiny_deepseek import save_tokenizer

RECIPE = "deepseek-r1-0528-qwen3-8b-fp4"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "attn_factor": 0.8782}
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "vocab_size": 512,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1000000,
    "rope_scaling": YARN,
    "quantization_config": FP4_WITHOUT_METHOD,
}


def command(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_tokenizer(folder, CONFIG["vocab_size"])
    return recipe_argv(RECIPE, folder)


def build(config):
    from vllm.model_executor.model_loader import get_model_loader

    return get_model_loader(config.load_config).create_model(config, config.model_config)


def rotary_table(argv):
    with as_rank(config := configure(argv), 0, 1):
        return build(config).model.layers[0].self_attn.rotary_emb.cos_sin_cache.float()


def test_the_rotary_layer_has_the_scale_that_the_checkpoint_asks_for(tmp_path):
    argv = command(tmp_path)
    ours, position = rotary_table(argv), argv.index("--hf-overrides") + 1
    overrides = json.loads(argv[position])
    del overrides["rope_parameters"]
    stock = rotary_table([*argv[:position], json.dumps(overrides), *argv[position + 1 :]])
    # The first entry is the cosine of 0, times the scale. The table is bfloat16.
    assert (ours[0, 0].item(), stock[0, 0].item()) == (1, pytest.approx(1 / YARN["attn_factor"], abs=2**-8))
    torch.testing.assert_close(ours, stock * YARN["attn_factor"], atol=2**-7, rtol=0)


def test_the_warm_up_names_the_kernels_that_vllm_chooses(tmp_path):
    with as_rank(config := configure(command(tmp_path)), 0, 1):
        build(config)
        [(backend, builder)] = attention_builders(config, 2**27)
    assert (backend, builder.use_xqa, builder.kv_cache_dtype) == ("FLASHINFER", True, torch.float8_e4m3fn)
    head, group = builder.head_dim, builder.num_qo_heads // builder.num_kv_heads
    chosen = {f"attention-{head}-fp8", f"xqa-{head}-fp8-page{builder.page_size}-group{group}-query1"}
    assert chosen <= set(load_recipe(find_recipe(RECIPE, tmp_path)).recipe.warmup)
