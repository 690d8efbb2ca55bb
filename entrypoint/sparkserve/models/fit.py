"""How a model's weights and KV cache share the memory of one or more Sparks."""

from dataclasses import dataclass, field

from sparkserve.models import footprint
from sparkserve.models.config import ModelConfig
from sparkserve.models.description import Description
from sparkserve.models.kv_cache import BATCHED_TOKENS, Cache, Storage, UnknownLayout, cache_of
from sparkserve.plan.launch import Launch, flag_value, json_flag
from sparkserve.plan.sizes import HIGHEST_SAFE_SHARE, SHARE

LARGEST_SHARE = 0.85
"""The most memory that a model without a recipe is given unasked."""


@dataclass(frozen=True)
class Sizing:
    """One model, and the memory that it may have on each node."""

    model: Description
    config: ModelConfig
    weights: int | None
    """In memory, over all nodes. None for a folder that holds none."""
    share: float = LARGEST_SHARE
    others: int = 0
    """What other servers take on each node."""
    fixed_cache: int | None = None
    """From --kv-cache-memory-bytes."""
    batched_tokens: int = BATCHED_TOKENS
    cache_width: int = 2
    """The bytes of one value in the cache, as it would be served."""
    storage: Storage = field(default_factory=Storage)

    @property
    def limit(self) -> int | None:
        return self.model.max_context(self.config)

    def splits(self, nodes: int) -> bool:
        heads = self.config.heads
        return heads is None or splits(heads, self.config.shared_kv_heads, nodes)

    def budget(self, nodes: int) -> int:
        """What vLLM may take on each node."""
        budget = (HIGHEST_SAFE_SHARE if self.fixed_cache else self.share) * footprint.SPARK_BYTES
        if self.others:
            left = HIGHEST_SAFE_SHARE * footprint.SPARK_BYTES - self.others - footprint.process_bytes(nodes)
            budget = min(budget, left)
        return max(round(budget), 0)

    def room(self, nodes: int) -> int | None:
        """What is left for the cache on each node. It is below zero where the weights do not fit."""
        if self.weights is None:
            return None
        left = self.budget(nodes) - self.weights // nodes - footprint.WORKING
        return min(left, self.fixed_cache) if self.fixed_cache else left

    def cache(self, nodes: int, width: int | None = None) -> Cache | None:
        """One node's cache, as served or all at `width`. None if `unknown_layout` has a reason."""
        storage = Storage(index="fp8" if width == 1 else "bf16") if width else self.storage
        try:
            return cache_of(self.config, ranks=nodes, width=width or self.cache_width, storage=storage)
        except UnknownLayout:
            return None

    @property
    def unknown_layout(self) -> str | None:
        try:
            cache_of(self.config, storage=self.storage)
        except UnknownLayout as reason:
            return str(reason)
        return None

    def longest(self, nodes: int, width: int | None = None, streams: int = 1, spare: int = 0) -> int | None:
        """The longest context that each of `streams` requests can have at once. None if it is not known."""
        room, cache = self.room(nodes), self.cache(nodes, width)
        if not self.splits(nodes) or (room is not None and room < spare):
            return 0
        if room is None or cache is None or self.limit is None:
            return None
        beside = 0 if self.fixed_cache else cache.fixed_bytes
        return cache.longest((room - spare - beside) / streams, self.limit, self.batched_tokens)


def splits(heads: int, kv_heads: int | None, ranks: int) -> bool:
    """Whether tensor parallelism can share these heads among this many ranks."""
    return heads % ranks == 0 and (kv_heads is None or max(kv_heads, ranks) % min(kv_heads, ranks) == 0)


def of_model(model: Description) -> Sizing:
    """Size a model as it is served without a recipe."""
    weights = footprint.in_memory(model.weights_bytes, model.config, 2) or None
    return Sizing(model, model.config, weights, cache_width=1 if model.brings_fp8_cache else 2)


def of_launch(launch: Launch, model: Description) -> Sizing:
    """Size a model as a recipe for a GPU serves it: with its drafter, share and cache type."""
    argv = launch.nodes[0].argv
    each = footprint.loaded_weights(launch, model)
    share = flag_value(argv, SHARE)
    return Sizing(
        model,
        model.config.overridden(json_flag(argv, "--hf-overrides")),
        each * len(launch.nodes) if each else None,
        share=float(share) if share else LARGEST_SHARE,
        fixed_cache=footprint.cache_budget(argv),
        batched_tokens=footprint.batched_tokens(argv),
        cache_width=footprint.cache_width(argv, model) or 2,
        storage=footprint.cache_storage(argv),
    )
