"""Predicts whether vLLM will recognise a checkpoint's quantization, by the rules of vLLM 0.36.0.

One that goes unrecognised is loaded as if unquantized, and fails minutes later with a shape error.
"""

import json
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sparkserve.base.findings import Finding, error, warning
from sparkserve.recipes.mods import known_mods
from sparkserve.weights.headers import read_json

_KEY = "quantization_config"
_FP8_KV_CACHE = {"type": "float", "num_bits": 8, "dynamic": False}
_SIGNS_OF_QUANTIZATION = ("bits", "config_groups", "load_in_4bit", "load_in_8bit", "weight_block_size")
# Methods that vLLM renames, and the values of --quantization that it accepts beside each.
_ACCEPTED = {
    "gptq": {"gptq_marlin", "auto_gptq", "marlin", "moe_wna16"},
    "awq": {"awq_marlin", "auto_awq", "marlin", "moe_wna16"},
    "fp8": {"deepseek_v4_fp8"},
    "mxfp4": {"gpt_oss_mxfp4"},
}
_RENAMED_BY_MODEL = ("deepseek_v4", "gpt_oss")


def check_quantization(
    folder: Path,
    config: Mapping[str, Any],
    known: Collection[str] | None,
    requested: str | None,
    overrides: Mapping[str, Any],
) -> list[Finding]:
    """Check the checkpoint's quantization against what vLLM knows.

    `known` is None for a vLLM other than ours, whose rules may differ: then there are only warnings.
    """
    declared = _declared(folder, config)
    effective = _overridden(declared, overrides)
    # A mod's method may claim any checkpoint. Its own check decides.
    if not effective or mod_providing(requested):
        return []
    if isinstance(effective, dict):
        problem = _problem(effective, declared, config, known, requested, overrides)
    else:
        problem = ("quantization-undetected", f"`{_KEY}` is not a JSON object", "Correct it, or remove it.")
    if problem is None:
        return []
    code, message, fix = problem
    return [(warning if known is None else error)(code, f"{folder / 'config.json'}: {message}", fix)]


def _problem(
    effective: Mapping[str, Any],
    declared: object,
    config: Mapping[str, Any],
    known: Collection[str] | None,
    requested: str | None,
    overrides: Mapping[str, Any],
) -> tuple[str, str, str] | None:
    method = _method(effective)
    original = declared if isinstance(declared, dict) else {}
    if not method:
        if not (_algorithm(effective) or any(key in effective for key in _SIGNS_OF_QUANTIZATION)):
            return None
        message = (
            "the weights are quantized, but without a `quant_method` vLLM would load them as unquantized"
        )
        return "quantization-undetected", message, _override_fix({**original, **effective}, overrides)
    if method in ("modelopt", "modelopt_fp4") and not _algorithm(effective):
        message = f"`{_KEY}` lacks `quant_algo`"
        if _KEY in overrides:
            message += ", because --hf-overrides replaces the whole of it"
        return "quantization-undetected", message, _override_fix({**original, **effective}, overrides)
    if requested == "humming" or str(config.get("model_type")).startswith("inkling"):
        return None
    if known is not None and method not in known and method != "auto-round":
        mod = mod_providing(method)
        fix = (
            f"Add `{mod}` to the recipe's mods."
            if mod
            else "Use another checkpoint, or an image that has it."
        )
        return "quantization-unknown", f"this vLLM has no quantization method {method!r}", fix
    if requested and not _accepts(method, requested, str(config.get("model_type"))):
        message = f"the checkpoint is {method!r}, which does not match --quantization {requested}"
        return "quantization-mismatch", message, "Remove --quantization: vLLM reads it from the checkpoint."
    return None


def _declared(folder: Path, config: Mapping[str, Any]) -> object:
    if config.get(_KEY) is not None:
        return config[_KEY]
    if (folder / "hf_quant_config.json").is_file():
        return read_json(folder / "hf_quant_config.json")
    text = _section(config, "text_config")
    return config.get("compression_config") or text.get(_KEY) or text.get("compression_config")


def _overridden(declared: object, overrides: Mapping[str, Any]) -> object:
    """Apply `--hf-overrides` to the quantization settings.

    An override replaces the top-level section whole, but is merged into one under `text_config`.
    """
    if _KEY in overrides:
        return overrides[_KEY]
    if nested := _section(_section(overrides, "text_config"), _KEY):
        return {**declared, **nested} if isinstance(declared, dict) else nested
    return declared


def _method(section: Mapping[str, Any]) -> str:
    nested = _section(section, "quantization")
    by_modelopt = _section(section, "producer").get("name") == "modelopt" or "modelopt_quant_config" in nested
    if by_modelopt and nested.get("quant_algo"):
        return "modelopt"
    return str(section.get("quant_method") or "").lower().replace("compressed_tensors", "compressed-tensors")


def _algorithm(section: Mapping[str, Any]) -> object:
    return _section(section, "quantization").get("quant_algo") or section.get("quant_algo")


def _accepts(method: str, requested: str, model_type: str) -> bool:
    if method.startswith("modelopt") or method == "auto-round":
        return True
    if method in ("fp8", "mxfp4") and model_type.startswith(_RENAMED_BY_MODEL):
        return True
    return requested == method or requested in _ACCEPTED.get(method, ())


def _override_fix(section: Mapping[str, Any], overrides: Mapping[str, Any]) -> str:
    if algorithm := _algorithm(section):
        facts = {**section, **_section(section, "quantization")}
        working: dict[str, Any] = {"quant_method": "modelopt", "quant_algo": algorithm}
        if ignored := facts.get("ignore") or facts.get("exclude_modules"):
            working["ignore"] = ignored
        if facts.get("group_size"):
            working["group_size"] = facts["group_size"]
        if scheme := facts.get("kv_cache_scheme") or facts.get("kv_cache_quant_algo"):
            working["kv_cache_scheme"] = _FP8_KV_CACHE if scheme == "FP8" else scheme
    elif "config_groups" in section and "format" in section:
        working = {**section, "quant_method": "compressed-tensors"}
    else:
        return "Use a checkpoint made for vLLM. Those for MLX, for one, do not load in it."
    value = json.dumps({**overrides, _KEY: working}, separators=(",", ":"))
    return f"Start vLLM with: --hf-overrides {shlex.quote(value)}"


def mod_providing(method: str | None) -> str | None:
    """The mod that adds this quantization method to vLLM."""
    providers = (mod.name for mod in known_mods().values() if method in mod.provides.get("quantization", ()))
    return next(providers, None)


def _section(mapping: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = mapping.get(key)
    return value if isinstance(value, Mapping) else {}
