"""A model's `config.json`, read by the rules of the locked vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sparkserve.models.table import Architecture, model_table

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len"),
)
_ROPE_ALREADY_COUNTED = (
    *("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling", "proportional"),
)
_LARGEST = 2**40


def section(data: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = data.get(key)
    return value if isinstance(value, Mapping) else {}


def count(data: Mapping[str, Any], *keys: str) -> int | None:
    """The first of these keys that holds a positive whole number."""
    values = (data.get(key) for key in keys)
    return next((value for value in values if type(value) is int and 0 < value < _LARGEST), None)


@dataclass(frozen=True)
class ModelConfig:
    data: Mapping[str, Any]

    def overridden(self, overrides: Mapping[str, Any]) -> "ModelConfig":
        """Apply `--hf-overrides`, which is merged into the text model's section and replaces the others."""
        merged = {
            key: {**section(self.data, key), **section(overrides, key)}
            for key in _TEXT_SECTIONS
            if key in overrides
        }
        return ModelConfig({**self.data, **overrides, **merged})

    @cached_property
    def text(self) -> Mapping[str, Any]:
        """The language model's own settings, over the sizes that Transformers assumes for its type."""
        own = next(filter(None, (section(self.data, key) for key in _TEXT_SECTIONS)), self.data)
        return {**model_table().defaults.get(str(own.get("model_type")), {}), **own}

    @property
    def model_type(self) -> str:
        return str(self.data.get("model_type") or "")

    @property
    def architecture(self) -> str | None:
        """The first architecture that vLLM has, or else the first that is named."""
        named = self.data.get("architectures")
        names = [name for name in named if isinstance(name, str)] if isinstance(named, list) else []
        return next(filter(model_table().find, names), next(iter(names), None))

    @property
    def implementation(self) -> Architecture | None:
        return model_table().find(self.architecture or "")

    @property
    def heads(self) -> int | None:
        return count(self.text, "num_attention_heads", "n_head", "n_heads")

    @property
    def kv_heads(self) -> int | None:
        if self.text.get("multi_query") and not self.text.get("new_decoder_architecture"):
            return 1
        keys = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num")
        return count(self.text, *keys, "num_attention_groups") or self.heads

    @property
    def shared_kv_heads(self) -> int | None:
        """The key-value heads that ranks share out. Latent attention has none."""
        return None if self.text.get("kv_lora_rank") else self.kv_heads

    @property
    def labels(self) -> int:
        """How many scores a classifier gives. Transformers assumes two."""
        return len(section(self.data, "id2label")) or count(self.data, "num_labels") or 2

    @property
    def max_context(self) -> int | None:
        """The longest `--max-model-len` that vLLM accepts, or None if the file does not say."""
        lengths = [length for key in _LENGTH_KEYS if (length := count(self.text, key))]
        if not (length := count(self.text, "model_max_length") or min(lengths, default=None)):
            return None
        rope = section(self.text, "rope_scaling") or section(self.text, "rope_parameters")
        factor = 1.0
        for each in [value for value in rope.values() if isinstance(value, Mapping)] or [rope]:
            scales = each.get("rope_type", each.get("type")) not in _ROPE_ALREADY_COUNTED
            if scales and isinstance(each.get("factor"), int | float) and 0 < each["factor"] < _LARGEST:
                factor = each["factor"]
        scaled = length if "gemma3" in self.model_type else int(length * factor)
        return max(scaled, count(self.data, "model_max_length") or 1)

    @property
    def quantization(self) -> Mapping[str, Any]:
        return section(self.data, "quantization_config") or section(self.text, "quantization_config")

    @property
    def stored_width(self) -> int | None:
        """The bytes of one unquantized weight in the files."""
        names = (part.get(key) for part in (self.data, self.text) for key in ("dtype", "torch_dtype"))
        name = next(filter(None, names), None)
        return {"float32": 4, "bfloat16": 2, "float16": 2}.get(str(name))

    @property
    def needs_remote_code(self) -> bool:
        """Whether only the repository's own Python can read this configuration."""
        is_known = self.model_type in model_table().model_types
        return "AutoConfig" in section(self.data, "auto_map") and not is_known
