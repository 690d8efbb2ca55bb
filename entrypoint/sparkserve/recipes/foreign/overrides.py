"""sparkrun's `overrides`: layers of defaults, variables and image that apply when their conditions hold."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, warning
from sparkserve.base.yamlfile import Document
from sparkserve.recipes.foreign.keys import Keys

_SIZES = {
    "tp": "tensor_parallel",
    "pp": "pipeline_parallel",
    "dp": "data_parallel",
    "ep": "expert_parallel",
    "cp": "context_parallel",
}
# Every node is a DGX Spark, and the engine is vLLM on its own executor. Any of a selector's names matches.
_FIXED: dict[str, tuple[Any, ...]] = {
    "gpus_per_node": (1,),
    "runtime": ("vllm", "vllm-distributed"),
    "runtime_family": ("vllm",),
    "platform": ("dgx-spark", "dgx_spark"),
    "vendor": ("nvidia",),
    "accelerator": ("gb10",),
    "arch": ("sm_121", "sm_121a", "sm121", 12.1),
    "memory_gb": (121,),
}
_ORDER: dict[str, Callable[[float, float], bool]] = {
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
}


def apply_overrides(
    keys: Keys, variables: Mapping[str, Any], nodes: int, document: Document
) -> tuple[Keys, list[Finding]]:
    """Apply each override whose conditions hold.

    `variables` are the defaults under the user's values. No layer sees another layer's.
    """
    facts = (
        _FIXED | {"nodes": (nodes,)} | {short: (variables.get(name, 1),) for short, name in _SIZES.items()}
    )
    findings = []
    for position, layer in enumerate(keys.overrides):
        try:
            settings = layer.when.get("config", {})
            conditions = [(facts[name], wanted) for name, wanted in layer.when.items() if name != "config"]
            conditions += [((variables.get(name),), wanted) for name, wanted in dict(settings).items()]
            outcomes = [_holds(*condition) for condition in conditions]
        except (KeyError, TypeError, ValueError) as problem:
            where = document.where("overrides", position)
            message = f"an override is left out, because its condition cannot be judged: {clip(str(problem))}"
            findings.append(warning("key-not-followed", f"{message} ({where})", "Set its values with -o."))
            continue
        if all(outcomes):
            merged = {"defaults": keys.defaults | layer.defaults, "env": keys.env | layer.env}
            keys = keys.model_copy(update=merged | {"container": layer.container or keys.container})
    return keys, findings


def _holds(actual: tuple[Any, ...], wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        choices = wanted if isinstance(wanted, list) else [wanted]
        return bool({str(value).lower() for value in actual} & {str(value).lower() for value in choices})
    outcomes = [
        _holds(actual, value) == (name in ("eq", "in"))
        if name in ("eq", "in", "ne", "not_in")
        else _ORDER[name](float(actual[0]), float(value))
        for name, value in wanted.items()
    ]
    return all(outcomes)
