"""The mod's header check. Needs neither torch nor vLLM."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkserve.weights.headers import CheckpointError, read_json
from sparkserve_mods.exl3 import layout
from sparkserve_mods.exl3.inventory import Inventory, take_inventory
from sparkserve_mods.shards import abridge, read_shards

METHOD = "exl3"

_RESCALED = ("laguna", "mimo_v2", "mistral4")
"""Types of model whose weights exllamav3 rescales as it converts, and makes up for only in its own code."""


def has_deepseek_layout(config: Mapping[str, Any], folder: Path) -> bool:
    """Whether this is a DeepSeek V4 with DeepSeek's own dense layers, which has a loader of its own."""
    kind = config.get("model_type")
    # vLLM renames the type for the drafter, as it does V3's.
    if not (kind == "deepseek_v4" or (kind == "deepseek_mtp" and "compress_ratios" in config)):
        return False
    headers, _ = read_shards(folder)
    return not any("layers.0.attn.wq_b.trellis" in header for header in headers)


def check(folder: Path) -> list[str]:
    """Why the checkpoint would not load, from `config.json` and the safetensors headers alone."""
    try:
        config = read_json(folder / "config.json")
    except CheckpointError as problem:
        return [str(problem)]
    if has_deepseek_layout(config, folder):
        return layout.check(folder)
    return _config_problems(config) or abridge(read_inventory(folder).problems)


def read_inventory(folder: Path) -> Inventory:
    headers, damaged = read_shards(folder)
    return Inventory(problems=damaged) if damaged else take_inventory(headers)


def architecture_problems(config: Mapping[str, Any]) -> list[str]:
    kinds = [str(section.get("model_type")) for section in _sections(config)]
    return [
        f"its model_type is {kind}, whose weights exllamav3 rescales in a way that the files do not record"
        for kind in kinds
        if kind.startswith(_RESCALED)
    ][:1]


def _config_problems(config: Mapping[str, Any]) -> list[str]:
    settings = next(filter(None, (each.get("quantization_config") for each in _sections(config))), None)
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    if method != METHOD:
        return [f"config.json has quant_method {method!r}, and this mod loads {METHOD!r}"]
    return architecture_problems(config)


def _sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [section for section in (config, config.get("text_config")) if isinstance(section, Mapping)]
