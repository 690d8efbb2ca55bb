"""Print the model table of the vLLM that this Python has, taken from its registries and Transformers'."""

import contextlib
import inspect
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

FORMAT = 1

_OWN_CACHE = re.compile(
    r"IsHybrid|IsAttentionFree|HasInnerState|kv_sharing_target|ChunkedLocalAttention|CrossAttention\(|"
    r"get_kv_cache_(config|groups)"
)
_ONLY_TRANSCRIBES = re.compile(r"supports_transcription_only\b.* = True")
_SIZES = (
    "head_dim",
    "num_attention_heads",
    "num_key_value_heads",
    "num_hidden_layers",
    "max_position_embeddings",
    "sliding_window",
)


def _architectures() -> dict[str, dict[str, Any]]:
    import vllm
    from vllm.model_executor.models import registry

    tasks = {
        "generate": {
            **registry._TEXT_GENERATION_MODELS,
            **registry._MULTIMODAL_MODELS,
            **registry._TRANSFORMERS_SUPPORTED_MODELS,
        },
        "draft": registry._SPECULATIVE_DECODING_MODELS,
        "embed": registry._EMBEDDING_MODELS,
        "classify": registry._SEQUENCE_CLASSIFICATION_MODELS,
        "pool": {
            **registry._LATE_INTERACTION_MODELS,
            **registry._REWARD_MODELS,
            **registry._TOKEN_CLASSIFICATION_MODELS,
        },
    }
    found = {}
    for task, models in reversed(tasks.items()):  # the first task of an architecture wins
        for name in models:
            module = registry.ModelRegistry.models[name].module_name
            path = Path(vllm.__file__).parent.parent / module.replace(".", "/")
            files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
            source = "" if "transformers" in module else "".join(file.read_text() for file in files)
            found[name] = {
                "task": "transcribe" if _ONLY_TRANSCRIBES.search(source) else task,
                "module": module.removeprefix("vllm."),
                "own_cache": bool(_OWN_CACHE.search(source)),
            }
    return found


def _defaults() -> dict[str, dict[str, int]]:
    """For the model types whose head size does not follow from their width: what `config.json` may omit."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    found = {}
    for model_type, kind in CONFIG_MAPPING.items():
        parameters = inspect.signature(kind.__init__).parameters
        defaults = {key: parameters[key].default for key in _SIZES if key in parameters}
        sizes = {key: value for key, value in defaults.items() if type(value) is int}
        if "head_dim" in sizes:
            found[model_type] = sizes
    return found


def extract() -> dict[str, Any]:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from vllm import __version__
    from vllm.config.model import iter_architecture_defaults
    from vllm.model_executor.models import registry
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    return {
        "format": FORMAT,
        "vllm": __version__,
        "architectures": _architectures(),
        "removed": dict(registry._PREVIOUSLY_SUPPORTED_MODELS),
        "suffixes": [[suffix, convert] for suffix, (_, convert) in iter_architecture_defaults()],
        "model_types": sorted({*CONFIG_MAPPING_NAMES, *_CONFIG_REGISTRY}),
        "defaults": _defaults(),
    }


def dumps(table: dict[str, Any]) -> str:
    """One entry a line, so that an upgrade reads well as a diff."""

    def lines(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{\n" + ",\n".join(f'  "{key}": {json.dumps(value[key])}' for key in sorted(value)) + "\n }"

    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in table.items()) + "\n}\n"


if __name__ == "__main__":
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_PLUGINS="")  # needs no GPU, sees no plugin's models
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to standard output
        text = dumps(extract())
    print(text, end="")
