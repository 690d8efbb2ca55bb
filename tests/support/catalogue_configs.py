"""A made-up `config.json` for each model of the catalogue, and what vLLM makes of a command for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support import big_models, simulated_spark, tiny_engram, tiny_minimax
from tests.support.deepseek_configs import native_config, real_config
from tests.support.quantized_configs import FP4_WITHOUT_METHOD
from tests.support.tiny_deepseek import save_tokenizer

_LONGEST = {"max_position_embeddings": 1 << 20}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AUTO_ROUND = {
    "quant_method": "auto-round",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "packing_format": "auto_round:auto_gptq",
}


def _plain(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, 512)


def _of_type(architecture, model_type, quantization=None, **more):
    """Transformers' defaults supply the rest."""
    config = {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16", **more}
    return partial(_plain, config | ({"quantization_config": quantization} if quantization else {}))


def _lengthen(folder):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(_LONGEST)
    for key in ("rope_scaling", "rope_parameters"):
        if "factor" in (rope := text.get(key) or {}):
            rope["original_max_position_embeddings"] = int(text["max_position_embeddings"] // rope["factor"])
    (folder / "config.json").write_text(json.dumps(config))


def _minimax(make, folder):
    tiny_minimax.write(folder, *make())
    _lengthen(folder)


def _engram(folder):
    tiny_engram.write(folder)
    _lengthen(folder)


@dataclass(frozen=True)
class Model:
    write: Callable[[Path], None]
    quantization: str | None
    """What vLLM should resolve it to."""


_QWEN3 = partial(_of_type, "Qwen3ForCausalLM", "qwen3", **_LONGEST)
_QWEN35 = partial(_of_type, "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text_config=_LONGEST)
_EXL3 = Model(partial(_plain, real_config("exl3")), "exl3")
MODELS = {
    "Qwen/Qwen3-4B-Instruct-2507": Model(_QWEN3(), None),
    "NVFP4/DeepSeek-R1-0528-Qwen3-8B-FP4": Model(_QWEN3(FP4_WITHOUT_METHOD), "modelopt_fp4"),
    "Intel/Qwen3.5-122B-A10B-int4-AutoRound": Model(_QWEN35(_AUTO_ROUND), "inc"),
    "Qwen/Qwen3.5-122B-A10B-FP8": Model(_QWEN35(_FP8), "fp8"),
    "openai/gpt-oss-120b": Model(
        _of_type("GptOssForCausalLM", "gpt_oss", {"quant_method": "mxfp4"}), "gpt_oss_mxfp4"
    ),
    "deepseek-ai/DeepSeek-V4-Flash-0731": Model(partial(_plain, native_config()), "deepseek_v4_fp8"),
    "wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2-calibrated-v0": _EXL3,
    "wrldsuksgo2mars/DeepSeek-V4-Flash-0731-EXL3-K2-calibrated-v1": _EXL3,
    "bleysg/DeepSeek-V4-Flash-IQ2XXS-Q2K-FP8-120GB-target": Model(
        partial(_plain, real_config("hybrid-iq2")), "deepseek_v4_hybrid_iq2"
    ),
    "deepseek-ai/DeepSeek-V4.1-Flash": Model(_engram, "deepseek_v4_fp8"),
    "Sebesky/MiniMax-M3-W4A16-GPTQ": Model(partial(_minimax, tiny_minimax.target), "compressed-tensors"),
    "Sebesky/MiniMax-M3-EAGLE3-RTN-INT4": Model(
        partial(_minimax, tiny_minimax.drafter), "compressed-tensors"
    ),
}


def write(repo, folder):
    assert repo in MODELS, f"a new recipe needs a config.json for {repo} in {__file__}"
    folder.mkdir()
    MODELS[repo].write(folder)
    return folder


def describe(argv, mods):
    """Runs inside the simulated Spark."""
    with big_models.mods(*mods):
        config = simulated_spark._engine_config(argv)
    return {
        "quantization": config.model_config.quantization,
        "ranks": config.parallel_config.world_size,
        "length": config.model_config.max_model_len,
        "cache": config.cache_config.cache_dtype,
    }
