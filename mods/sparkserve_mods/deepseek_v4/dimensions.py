"""The sizes of a DeepSeek V4, read from its `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_EXPERT_SLOTS = 100_000
"""Layers times experts. V4-Flash has 11,776, its drafter included."""
MAX_VISION_LAYERS = 1000

_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# What vLLM builds when `n_mtp_layers` is absent. `num_nextn_predict_layers` says 1 regardless.
_DSPARK_LAYERS = 3


class ConfigError(ValueError):
    """`config.json` does not describe a DeepSeek V4 that these mods can load."""


@dataclass(frozen=True)
class Drafter:
    layers: int
    target_layers: int
    """How many of the target's layers feed it."""
    markov_rank: int
    confidence_head: bool


@dataclass(frozen=True)
class Vision:
    layers: int
    hidden: int
    inner: int
    patch: int
    """The side of a patch, in pixels."""
    merge: int
    """The side of the square of patches that makes one token."""


@dataclass(frozen=True)
class Dimensions:
    vocabulary: int
    hidden: int
    streams: int
    heads: int
    head_size: int
    query_rank: int
    output_groups: int
    output_rank: int
    index_heads: int
    index_head_size: int
    experts: int
    shared_experts: int
    expert_width: int
    top_k: int
    hash_layers: int
    compression: tuple[int, ...]
    """Each layer's ratio: 0, 4 or 128."""
    drafter: Drafter | None
    vision: Vision | None = None


def read_dimensions(config: Mapping[str, Any]) -> Dimensions:
    """Read the model's sizes from its configuration.

    Accepts DeepSeek's own keys and those that Transformers turns them into.
    """
    if config.get("model_type") != "deepseek_v4":
        raise ConfigError(f"config.json has model_type {config.get('model_type')!r}, expected 'deepseek_v4'")
    layers, experts = _size(config, "num_hidden_layers"), _size(config, "n_routed_experts")
    drafter = _drafter(config)
    if (slots := (layers + (drafter.layers if drafter else 0)) * experts) > MAX_EXPERT_SLOTS:
        raise ConfigError(
            f"config.json describes {slots:,} experts in all; the limit is {MAX_EXPERT_SLOTS:,}"
        )
    return Dimensions(
        vocabulary=_size(config, "vocab_size"),
        hidden=_size(config, "hidden_size", multiple_of=256),
        streams=_size(config, "hc_mult"),
        heads=_size(config, "num_attention_heads"),
        head_size=_size(config, "head_dim"),
        query_rank=_size(config, "q_lora_rank"),
        output_groups=_size(config, "o_groups"),
        output_rank=_size(config, "o_lora_rank"),
        index_heads=_size(config, "index_n_heads"),
        index_head_size=_size(config, "index_head_dim"),
        experts=experts,
        shared_experts=_size(config, "n_shared_experts"),
        expert_width=_size(config, "moe_intermediate_size", multiple_of=256),
        top_k=_size(config, "num_experts_per_tok"),
        hash_layers=_hash_layers(config),
        compression=_compression(config, layers),
        drafter=drafter,
        vision=_vision(config),
    )


def _size(config: Mapping[str, Any], key: str, *, least: int = 1, multiple_of: int = 1) -> int:
    if key not in config:
        raise ConfigError(f"config.json has no {key}")
    value = config[key]
    if type(value) is not int or value < least:
        raise ConfigError(f"config.json has {key} = {value!r}, expected a whole number of at least {least}")
    if value % multiple_of:
        raise ConfigError(f"config.json has {key} = {value}, expected a multiple of {multiple_of}")
    return value


def _list(config: Mapping[str, Any], key: str, length: int) -> list[Any]:
    value = config.get(key)
    if not isinstance(value, list) or len(value) < length:
        raise ConfigError(f"config.json needs {key}, a list of at least {length} entries")
    return value


def _hash_layers(config: Mapping[str, Any]) -> int:
    if config.get("mlp_layer_types") is None:
        return _size(config, "num_hash_layers", least=0)
    return _list(config, "mlp_layer_types", 1).count("hash_moe")


def _compression(config: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    key = "compress_ratios" if config.get("layer_types") is None else "layer_types"
    entries = _list(config, key, layers)[:layers]
    known: list[object] = [*(_RATIOS if key == "layer_types" else _RATIOS.values())]
    for entry in entries:
        if entry not in known:
            raise ConfigError(f"config.json has {entry!r} in {key}, expected one of {known}")
    return tuple(_RATIOS.get(entry, entry) for entry in entries)


def _vision(config: Mapping[str, Any]) -> Vision | None:
    if not config.get("vision_n_layers"):
        return None
    if (layers := _size(config, "vision_n_layers")) > MAX_VISION_LAYERS:
        raise ConfigError(f"config.json has vision_n_layers = {layers:,}; the limit is {MAX_VISION_LAYERS:,}")
    keys = ("dim", "inter_dim", "patch_size", "downsample_ratio")
    return Vision(layers, *(_size(config, f"vision_{key}") for key in keys))


def _drafter(config: Mapping[str, Any]) -> Drafter | None:
    if not config.get("dspark_target_layer_ids"):
        return None
    return Drafter(
        layers=_size(config, "n_mtp_layers") if config.get("n_mtp_layers") else _DSPARK_LAYERS,
        target_layers=len(_list(config, "dspark_target_layer_ids", 1)),
        markov_rank=_size(config, "dspark_markov_rank"),
        confidence_head=bool(config.get("enable_confidence_head", True)),
    )
