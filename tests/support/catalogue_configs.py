"""A `config.json` for each model of the catalogue, and what vLLM makes of a command for it.

Each has a few layers, one of every kind, at the published width. None is a copy of the checkpoint's own file.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

from transformers import AutoTokenizer

from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support import big_models, mixed_configs, simulated_spark, tiny_engram, tiny_minimax
from tests.support.deepseek_configs import MIXED, PRUNED, VISION, native_config, real_config
from tests.support.deepseek_headers import expected_headers, write_hollow, write_hollow_drafter
from tests.support.quantized_configs import FP4_WITHOUT_METHOD
from tests.support.tiny_deepseek import save_tokenizer

RECIPES = {name: load_recipe(path).recipe for name, path in catalogue().items()}
# The CPU recipes are served by other tests, and another image has another vLLM.
ON_OUR_GPU_IMAGE = [name for name, recipe in RECIPES.items() if recipe.device == "gpu" and not recipe.image]
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AUTO_ROUND = {
    "quant_method": "auto-round",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "packing_format": "auto_round:auto_gptq",
    "block_name_to_quantize": "model.language_model.layers",
    "extra_config": {r".*shared_expert_gate": {"bits": 16}, r".*mlp\.gate$": {"bits": 16}},
}


def _plain(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, 512)


def _of_type(architecture, model_type, quantization=None, **more):
    """Transformers' defaults supply the rest."""
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16", **more}
    return config | ({"quantization_config": quantization} if quantization else {})


def _qwen3(quantization=None, **sizes):
    shared = {"num_hidden_layers": 2, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    return partial(_plain, _of_type("Qwen3ForCausalLM", "qwen3", quantization, **shared | sizes))


def _qwen35(quantization, folder):
    _qwen35_family(quantization, "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", {}, folder)


def _qwen35_family(quantization, architecture, model_type, sizes, folder):
    save_tokenizer(folder, 512)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    markers = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    markers |= {"vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{word}|>" for word in markers.values()], special_tokens=True)
    tokenizer.save_pretrained(folder)
    text = {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "hidden_size": 3072,
        "num_attention_heads": 32,
        "linear_num_value_heads": 64,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        **sizes,
    }
    config = _of_type(
        architecture,
        model_type,
        quantization,
        text_config=text,
        vision_config={"depth": 1, "out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []},
        **{
            f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{word}|>") for key, word in markers.items()
        },
    )
    (folder / "config.json").write_text(json.dumps(config))
    patches = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    patches |= {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 20}}
    for name, kind in (
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessor"}),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        settings = {"processor_class": "Qwen3VLProcessor"} | patches | kind
        (folder / f"{name}_config.json").write_text(json.dumps(settings))


def _qwen35_fp8(folder):
    layers = [f"model.language_model.layers.{number}" for number in range(2)]
    parts = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b")
    vision = ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
    plain = [f"{layer}.{part}" for layer in layers for part in parts] + ["lm_head"]
    plain += [f"model.visual.blocks.0.{part}" for part in vision]
    plain += [f"model.visual.merger.linear_fc{number}" for number in (1, 2)]
    _qwen35(_FP8 | {"modules_to_not_convert": plain}, folder)


def _shallow(config):
    drafter = {"dspark_target_layer_ids": [1, 2, 3]} if "dspark_target_layer_ids" in config else {}
    return config | {"num_hidden_layers": 4} | drafter


def _two_bit(mod, folder):
    config = _shallow(real_config(mod)) | {"n_routed_experts": 16}
    save_tokenizer(write_hollow(folder, config, expected_headers(mod, config)), 512)


def _pruned(folder):
    """With all its experts, as their number is what vLLM's routers lack."""
    config = _shallow(real_config(PRUNED))
    save_tokenizer(write_hollow(folder, config, expected_headers(PRUNED, config)), 512)


def _two_bit_vision(folder):
    """As in the revision whose config.json lacks the tower. vLLM insists on the image tokens' ids."""
    config = _shallow(real_config(VISION)) | {"n_routed_experts": 16}
    bare = {key: value for key, value in config.items() if not key.startswith("vision_")}
    save_tokenizer(write_hollow(folder, bare, expected_headers(VISION, config)), config["vocab_size"])


def _hybrids_drafter(folder):
    write_hollow_drafter(folder, _shallow(real_config("hybrid-iq2")) | {"n_routed_experts": 16})


def _minimax(make, folder, **sizes):
    """The widths are the defaults of Transformers' class for this model."""
    from transformers import MiniMaxM3VLTextConfig

    config, _ = make()
    text, real = config.get("text_config", config), MiniMaxM3VLTextConfig()
    text |= {
        key: getattr(real, key) for key, value in text.items() if type(value) is int and "layers" not in key
    }
    text |= sizes
    (folder / "config.json").write_text(json.dumps(config))
    tiny_minimax.tokenizer().save_pretrained(folder)


def _engram(folder):
    """The Engram tables stay short."""
    sizes = {
        "vocab_size": 129280,
        "engram_compressed_vocab_size": 129280,
        "hidden_size": 5120,
        "moe_intermediate_size": 2304,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "n_routed_experts": 384,
        "dspark_n_routed_experts": 128,
        "num_hidden_layers": 5,
        "compress_ratios": [0, 0, 2, 1, 1, 0, 0, 0],
        "index_source_layer_ids": [2, 3, 4],
        "dspark_target_layer_ids": [2, 3, 4],
        "candidate_source_layer_id": 3,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "max_position_embeddings": 1 << 20,
        "rope_scaling": tiny_engram.TEXT_CONFIG["rope_scaling"] | {"original_max_position_embeddings": 65536},
    }
    with patch.dict(tiny_engram.TEXT_CONFIG, sizes):
        tiny_engram.write_hollow(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = [f"w{number}" for number in range(sizes["vocab_size"])]
    words[129264] = "<\uff5cdeepseek_image\uff5c>"  # vLLM insists on this id.
    tokenizer["model"]["vocab"] = {word: number for number, word in enumerate(words)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@dataclass(frozen=True)
class Model:
    write: Callable[[Path], None]
    quantization: str | None
    """What vLLM should resolve it to."""
    has_weights: bool = False
    """Whether `write` also makes files, without data, for the recipe's own loader."""


_EXL3 = Model(partial(_two_bit, "exl3"), "exl3", has_weights=True)
_GPT_OSS = _of_type("GptOssForCausalLM", "gpt_oss", {"quant_method": "mxfp4"}, num_hidden_layers=2)
_RERANKER = _of_type("XLMRobertaForSequenceClassification", "xlm-roberta", id2label={"0": "LABEL_0"})
_RERANKER |= {"num_hidden_layers": 2, "hidden_size": 1024, "num_attention_heads": 16, "dtype": "float32"}
_RERANKER |= {"intermediate_size": 4096, "max_position_embeddings": 8194, "type_vocab_size": 1}
# The drafter reads layers 2, n // 2 and n - 3, which must differ.
_M3_LAYERS = {
    "num_hidden_layers": 7,
    "layer_types": ["full_attention"] * 3 + ["minimax_m3_sparse"] * 4,
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 4,
}
MODELS = {
    "Qwen/Qwen3-4B-Instruct-2507": Model(
        _qwen3(hidden_size=2560, intermediate_size=9728, max_position_embeddings=262144), None
    ),
    "NVFP4/DeepSeek-R1-0528-Qwen3-8B-FP4": Model(
        _qwen3(FP4_WITHOUT_METHOD, hidden_size=4096, intermediate_size=12288, max_position_embeddings=131072),
        "modelopt_fp4",
    ),
    "Intel/Qwen3.5-122B-A10B-int4-AutoRound": Model(partial(_qwen35, _AUTO_ROUND), "inc"),
    "Qwen/Qwen3.5-122B-A10B-FP8": Model(_qwen35_fp8, "fp8"),
    "openai/gpt-oss-120b": Model(partial(_plain, _GPT_OSS), "gpt_oss_mxfp4"),
    "deepseek-ai/DeepSeek-V4-Flash-0731": Model(
        partial(_plain, _shallow(native_config())), "deepseek_v4_fp8"
    ),
    "wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2-calibrated-v0": _EXL3,
    "wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2-calibrated-v1": _EXL3,
    "0xSero/deepseek-v4-flash-0731-spark": Model(_pruned, "exl3", has_weights=True),
    "wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2.1-D2.2-calibrated-v3": Model(
        partial(_two_bit, MIXED), "exl3", has_weights=True
    ),
    "wrldsuksgo2mars/DeepSeek-V4-Flash-Vision-Exp-EXL3-K2.2-D2-v1": Model(
        _two_bit_vision, "exl3", has_weights=True
    ),
    "deepseek-ai/DeepSeek-V4-Flash-DSpark": Model(_hybrids_drafter, "deepseek_v4_fp8", has_weights=True),
    "bleysg/DeepSeek-V4-Flash-IQ2XXS-Q2K-FP8-120GB-target": Model(
        partial(_two_bit, "hybrid-iq2"), "deepseek_v4_hybrid_iq2", has_weights=True
    ),
    "deepseek-ai/DeepSeek-V4.1-Flash": Model(_engram, "deepseek_v4_fp8"),
    "deepseek-ai/DeepSeek-V4.1-Flash-1017": Model(_engram, "deepseek_v4_fp8"),
    "thinkingmachines/Inkling-2-Mini": Model(mixed_configs.inkling, "inkling2"),
    "nvidia/Qwen3.8-27B-NVFP4": Model(partial(_qwen35_family, *mixed_configs.QWEN_27B), "modelopt_mixed"),
    "z-lab/Qwen3.8-27B-DFlash2": Model(partial(_plain, mixed_configs.DFLASH2), None),
    "nvidia/Qwen3.6-35B-A3B-NVFP4": Model(partial(_qwen35_family, *mixed_configs.QWEN_35B), "modelopt_mixed"),
    "local-inference-lab/Qwen3.8-Flash-Next-NVFP4": Model(
        partial(_qwen35_family, *mixed_configs.QWEN_FLASH_NEXT), "modelopt_mixed"
    ),
    "nvidia/GLM-5.3-Flash-NVFP4": Model(partial(_plain, mixed_configs.GLM), "modelopt_fp4"),
    "Qwen/Qwen3-Embedding-0.6B": Model(
        _qwen3(hidden_size=1024, intermediate_size=3072, num_attention_heads=16), None
    ),
    "BAAI/bge-reranker-v2-m3": Model(partial(_plain, _RERANKER), None),
    "Sebesky/MiniMax-M3-W4A16-GPTQ": Model(
        partial(_minimax, tiny_minimax.target, **_M3_LAYERS), "compressed-tensors"
    ),
    "Sebesky/MiniMax-M3-EAGLE3-RTN-INT4": Model(
        partial(_minimax, tiny_minimax.drafter, num_key_value_heads=64), "compressed-tensors"
    ),
}


def write(repo, folder):
    assert repo in MODELS, f"a new recipe needs a config.json for {repo} in {__file__}"
    folder.mkdir(exist_ok=True)
    MODELS[repo].write(folder)
    return folder


def describe(argv, mods):
    """Runs inside the simulated Spark."""
    # A drafter's class may import the compiler's passes, which name the kernels that are absent here.
    sys.modules.setdefault("vllm.compilation.passes.pass_manager", MagicMock())
    with big_models.mods(*mods):
        config = simulated_spark._engine_config(argv)
    return {
        "quantization": config.model_config.quantization,
        "ranks": config.parallel_config.world_size,
        "length": "auto"
        if config.model_config.original_max_model_len == -1
        else config.model_config.max_model_len,
        "cache": config.cache_config.cache_dtype,
    }
