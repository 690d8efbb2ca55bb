"""How much KV cache a context takes, as the locked vLLM lays it out on a GB10.

vLLM sorts the layers into groups. All groups take blocks of one size from one pool: full attention a block
for every so many tokens, a sliding window only for its reach, and a recurrent state a fixed number.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.models.config import ModelConfig, count, section
from sparkserve.plan.sizes import KVARN, NVFP4

BATCHED_TOKENS = 8192
"""The tokens in a step of a model that is served without a recipe."""
_BATCHES_IN_FLIGHT = 2
_BLOCK_TOKENS = 64
_PACKED_TOKENS, _PACKED_HEADS = 128, (64, 128)
_INDEX_BITS = {"auto": 16, "bf16": 16, "fp8": 8, "fp8_e4m3": 8, NVFP4: 4.5}
_STATE_BLOCKS = 3
"""A recurrent layer keeps this many states for a request, with prefix caching."""
_MOST_LAYERS = 4096
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_GATED_DELTA_NETS = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_FULL_LAYER_EVERY = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2}
"""What Transformers assumes for these types where `layer_types` is absent."""
_WINDOW_ON_ALL_LAYERS = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")
_OTHER_LAYOUTS = re.compile(
    "index_(topk|head_dim)|.*(mamba|ssm_|swa_|hybrid|sparse_att|cross_att|kv_shar|kv_source).*|global_head_dim|"
    "attention_chunk_size|block_configs|layers_block_type|attn_type_list|linear_attn_config|compress_ratios|"
    "is_encoder_decoder|num_loops|total_ut_steps"
)


class UnknownLayout(Exception):
    """No figure can be given. The text says why."""


@dataclass(frozen=True)
class Storage:
    """What a command says of the cache, beside the width of a value."""

    packed: str | None = None
    """A cache type of the mod `packed-kv`, for which the width does not count."""
    index: str = "auto"
    """The type of MiniMax-M3's index keys."""
    requests: int = 1
    """How many may run at once."""


_PLAIN = Storage()


@dataclass(frozen=True)
class _Groups:
    number: int
    block_tokens: int
    window: int | None = None
    states: int = 0


@dataclass(frozen=True)
class Cache:
    """The cache of one rank."""

    kind: str
    block_bytes: int
    groups: tuple[_Groups, ...]
    fixed_bytes: int = 0
    """Taken beside the blocks, whatever the context: KVarN's last tokens of every request, in 16 bits."""

    @property
    def token_bytes(self) -> int:
        """What each further token adds, once the windows are full."""
        growing = (each for each in self.groups if each.window is None and not each.states)
        return sum(each.number * self.block_bytes // each.block_tokens for each in growing)

    def bytes_for(self, context: int, batched_tokens: int = BATCHED_TOKENS) -> int:
        """What vLLM must have for one request of this length."""
        blocks = 0
        for each in self.groups:
            if each.window is None:
                blocks += each.number * (each.states or _ceil(context, each.block_tokens))
            else:
                reach = min(each.window - 1 + _BATCHES_IN_FLIGHT * batched_tokens, context)
                blocks += each.number * (_ceil(reach, each.block_tokens) + 1)
        return blocks * self.block_bytes

    def longest(self, room: float, limit: int, batched_tokens: int = BATCHED_TOKENS) -> int:
        """The longest context, up to `limit`, that one request can have in `room` bytes."""
        return bisect_right(
            range(1, limit + 1), room, key=lambda length: self.bytes_for(length, batched_tokens)
        )


def cache_of(config: ModelConfig, *, ranks: int = 1, width: int = 2, storage: Storage = _PLAIN) -> Cache:
    """Lay out the cache of one of `ranks` tensor-parallel ranks, at `width` bytes a value.

    Raises `UnknownLayout` rather than guess.
    """
    text, implementation = config.text, config.implementation
    if implementation is None:
        raise UnknownLayout(f"vLLM has no {config.architecture or 'architecture for it'}")
    if implementation.module.endswith((".bert", ".bert_with_rope", ".roberta", ".modernbert")):
        return Cache("none (an encoder)", 0, ())
    layers = _need(text, "num_hidden_layers", "n_layer", "num_layers")
    if layers > _MOST_LAYERS:
        raise UnknownLayout(f"it has more than {_MOST_LAYERS} layers")
    if implementation.module == "models.minimax_m3":
        return _block_sparse(config, layers, ranks, width, storage)
    if storage.packed:
        if cache_of(config).kind != "grouped":
            raise UnknownLayout(f"{storage.packed} is for models whose layers all have full attention")
        return _packed(config, layers, ranks, storage)
    if config.model_type == "deepseek_v4":
        return _compressed(text, layers)
    if text.get("model_type") in _GATED_DELTA_NETS:
        return _linear(config, layers, ranks, width)
    if odd := [key for key, value in text.items() if value and _OTHER_LAYOUTS.fullmatch(key)]:
        raise UnknownLayout(f"its configuration has {odd[0]}")
    if text.get("kv_lora_rank"):
        if not implementation.module.endswith((".deepseek_v2", ".kimi_k25", ".glm4_moe_lite")):
            raise UnknownLayout(f"{config.architecture} has a latent attention of its own")
        row = (_need(text, "kv_lora_rank") + _need(text, "qk_rope_head_dim")) * width
        return _pooled("latent", {_FULL: layers}, row)
    if implementation.own_cache:
        raise UnknownLayout(f"{config.architecture} keeps a cache of its own kind")
    kinds = _layer_kinds(text, layers, (_FULL, _SLIDING))
    window = _need(text, "sliding_window") if _SLIDING in kinds else None
    return _pooled("sliding-window" if window else "grouped", kinds, _row(config, ranks, width), window)


def _ceil(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _need(text: Mapping[str, Any], *keys: str) -> int:
    if (value := count(text, *keys)) is None:
        raise UnknownLayout(f"its configuration gives no {keys[0]}")
    return value


def _row(config: ModelConfig, ranks: int, width: int) -> int:
    """The keys and values of one token in one layer. Ranks that outnumber the heads each hold a copy."""
    text = config.text
    if not (config.heads and config.kv_heads):
        raise UnknownLayout("its configuration gives no num_attention_heads")
    size = count(text, "head_dim", "kv_channels") or _need(text, "hidden_size", "n_embd") // config.heads
    return max(config.kv_heads // ranks, 1) * (size + (count(text, "v_head_dim") or size)) * width


def _layer_kinds(text: Mapping[str, Any], layers: int, known: tuple[str, str]) -> dict[str, int]:
    """How many layers there are of each kind."""
    model_type, listed = str(text.get("model_type")), text.get("layer_types")
    # Qwen's types always have a window's size, and a switch for it that is off unless stated.
    windowed = text.get("sliding_window") and text.get(
        "use_sliding_window", not model_type.startswith("qwen")
    )
    if isinstance(listed, list) and listed:
        kinds = dict(Counter(map(str, listed[:layers])))
    elif every := count(text, "full_attention_interval", "sliding_window_pattern") or (
        4 if _LINEAR in known else _FULL_LAYER_EVERY.get(model_type)
    ):
        kinds = {_FULL: layers // every, known[1]: layers - layers // every}
    elif windowed and model_type not in _WINDOW_ON_ALL_LAYERS:
        raise UnknownLayout("its configuration does not say which layers have the sliding window")
    else:
        kinds = {_SLIDING if windowed else _FULL: layers}
    if odd := sorted(kinds.keys() - known):
        raise UnknownLayout(f"it has layers of the kind {odd[0][:60]}")
    return {kind: number for kind, number in kinds.items() if number}


def _pooled(
    name: str, kinds: Mapping[str, int], row: int, window: int | None = None, tokens: int = _BLOCK_TOKENS
) -> Cache:
    """Sort layers with pages of one size into groups of one size, padded as vLLM pads them."""
    fewest, most = min(kinds.values()), max(kinds.values())
    size = most if most < 1.5 * fewest else fewest
    shapes = {
        _FULL: _Groups(1, tokens),
        _SLIDING: _Groups(1, tokens, window),
        _LINEAR: _Groups(1, tokens, states=_STATE_BLOCKS),
    }
    groups = (replace(shapes[kind], number=_ceil(number, size)) for kind, number in kinds.items())
    return Cache(name, size * tokens * row, tuple(groups))


def _linear(config: ModelConfig, layers: int, ranks: int, width: int) -> Cache:
    """Gated delta nets beside full attention, whose page is lengthened until it holds a whole state."""
    text, row = config.text, _row(config, ranks, width)
    key_size = _need(text, "linear_key_head_dim")
    values = _need(text, "linear_num_value_heads") * _need(text, "linear_value_head_dim")
    channels = 2 * _need(text, "linear_num_key_heads") * key_size + values
    state_width = 4 if text.get("mamba_ssm_dtype") == "float32" else 2
    state = channels * (_need(text, "linear_conv_kernel_dim") - 1) * 2 + values * key_size * state_width
    tokens = _BLOCK_TOKENS * _ceil(state, ranks * _BLOCK_TOKENS * row)
    return _pooled("linear", _layer_kinds(text, layers, (_FULL, _LINEAR)), row, tokens=tokens)


def _packed(config: ModelConfig, layers: int, ranks: int, storage: Storage) -> Cache:
    """Full attention in the pages of the mod `packed-kv`."""
    values = _row(config, ranks, 1)
    heads = max((config.kv_heads or 1) // ranks, 1)
    if (size := values // (2 * heads)) not in _PACKED_HEADS:
        raise UnknownLayout(f"{storage.packed} has no heads of {size}")
    if storage.packed != KVARN:
        return _pooled("grouped", {_FULL: layers}, values * 9 // 16, tokens=_PACKED_TOKENS)
    # Three bits a value. A tile also has three 16-bit scales a token and a channel, and one exact token.
    row = values * 3 // 8 + heads * (6 * (_PACKED_TOKENS + size) + 4 * size) // _PACKED_TOKENS
    tails = storage.requests * layers * 2 * _PACKED_TOKENS * values * 2
    return replace(_pooled("grouped", {_FULL: layers}, row, tokens=_PACKED_TOKENS), fixed_bytes=tails)


def _block_sparse(config: ModelConfig, layers: int, ranks: int, width: int, storage: Storage) -> Cache:
    """MiniMax-M3's cache: grouped attention, and on every rank an index key for each sparse layer."""
    text, older = config.text, section(config.text, "sparse_attention_config")
    kinds = text.get("layer_types") or older.get("sparse_attention_freq")
    if not isinstance(kinds, list):
        raise UnknownLayout("its configuration does not say which layers are sparse")
    if storage.index not in _INDEX_BITS:
        raise UnknownLayout(f"it has no index keys in {storage.index[:60]}")
    size = _need({**text, **older}, "sparse_index_dim", "index_head_dim")
    index = (
        sum(bool(kind) and kind != _FULL for kind in kinds[:layers]) * size * _INDEX_BITS[storage.index] / 8
    )
    plain = _pooled("grouped", {_FULL: layers}, _row(config, ranks, width), tokens=_PACKED_TOKENS)
    cache = _packed(config, layers, ranks, storage) if storage.packed else plain
    return replace(cache, kind="block-sparse", block_bytes=cache.block_bytes + round(index * _PACKED_TOKENS))


def _compressed(text: Mapping[str, Any], layers: int) -> Cache:
    """DeepSeek-V4's cache. Every rank holds all of it, and on a GB10 it is always in fp8."""
    listed = text.get("compress_ratios")
    ratios = Counter(map(str, listed[:layers] if isinstance(listed, list) else ()))
    sizes = (text.get("head_dim"), text.get("index_head_dim"))
    if not ratios["4"] or ratios.keys() - {"0", "1", "4", "128"} or sizes != (512, 128):
        raise UnknownLayout("its compression differs from that of DeepSeek-V4")

    def page(ratio: int, row: int) -> int:
        return _ceil(256 // ratio * row, 576) * 576

    # A row has 448 bytes of fp8, 128 of rotary bf16 and 8 of scales. The indexer's has 128 and 4.
    block = ratios["4"] * (page(4, 584) + page(4, 132)) + ratios["128"] * page(128, 584)
    groups = (
        _Groups(1, 256),
        _Groups(_ceil(layers, ratios["4"] + 1), 64, _need(text, "sliding_window")),
        # The compressors' states, over the tokens that are not compressed yet.
        _Groups(1, 4, 8),
        _Groups(min(ratios["128"], 1), 8, 128),
    )
    return Cache("compressed (always fp8)", block, groups)
