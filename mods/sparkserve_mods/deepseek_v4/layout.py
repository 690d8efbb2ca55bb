"""Every tensor that a checkpoint must hold: its name, shape and dtypes. Needs neither torch nor vLLM."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkserve_mods.deepseek_v4.dimensions import Dimensions, Drafter

DRAFTER_PREFIX = "mtp."

_FP8_BLOCK = 128
_FLOAT = ("BF16", "F32", "F16")


class Slot(NamedTuple):
    """Where in the model an expert tensor goes."""

    layer: int
    field: str
    """The parameter of the layer's routed experts."""
    within: tuple[int, ...] = ()
    """An index into that parameter."""
    split_axis: int | None = None
    """The tensor's axis that tensor parallelism divides."""


class Expected(NamedTuple):
    shape: tuple[int, ...]
    """Empty for a single number, which may also be stored with shape `[1]`."""
    dtypes: tuple[str, ...]
    """As safetensors spells them."""
    slot: Slot | None = None
    """Set for routed experts, which we place. vLLM places all other tensors."""


Entries = Iterator[tuple[str, Expected]]


@dataclass(frozen=True)
class Format:
    """What sets one quantized checkpoint apart from another."""

    quant_method: str
    fixed_settings: Mapping[str, Any]
    """The one value that each of these keys may have in `quantization_config`, if it is there."""
    expert_tensors: Callable[[str, int, Dimensions], Entries]
    """From a layer's name prefix and number to the tensors of its routed experts."""
    has_drafter: bool
    wo_a_is_fp8: bool
    explain: Callable[[str, tuple[int, ...], Expected], str | None] = lambda name, shape, expected: None
    """From a tensor with a wrong shape to the likely reason."""


def target_tensors(form: Format, sizes: Dimensions) -> dict[str, Expected]:
    table = {
        "embed.weight": Expected((sizes.vocabulary, sizes.hidden), _FLOAT),
        "head.weight": Expected((sizes.vocabulary, sizes.hidden), _FLOAT),
        **dict(_output("", sizes)),
    }
    for layer, ratio in enumerate(sizes.compression):
        prefix = f"layers.{layer}."
        table.update(_block(prefix, form, sizes, hash_routed=layer < sizes.hash_layers))
        table.update(_compression(f"{prefix}attn.", ratio, sizes))
        table.update(form.expert_tensors(f"model.{prefix}", layer, sizes))
    return table


def drafter_tensors(form: Format, sizes: Dimensions, drafter: Drafter) -> dict[str, Expected]:
    first, last = f"{DRAFTER_PREFIX}0.", f"{DRAFTER_PREFIX}{drafter.layers - 1}."
    markov = Expected((sizes.vocabulary, drafter.markov_rank), _FLOAT)
    table = {
        **dict(_fp8(f"{first}main_proj", sizes.hidden, sizes.hidden * drafter.target_layers)),
        f"{first}main_norm.weight": Expected((sizes.hidden,), _FLOAT),
        **dict(_output(last, sizes)),
        f"{last}markov_head.markov_w1.weight": markov,
        f"{last}markov_head.markov_w2.weight": markov,
    }
    if drafter.confidence_head:
        table[f"{last}confidence_head.proj.weight"] = Expected(
            (1, sizes.hidden + drafter.markov_rank), _FLOAT
        )
    for layer in range(drafter.layers):
        prefix = f"{DRAFTER_PREFIX}{layer}."
        table.update(_block(prefix, form, sizes, hash_routed=False))
        table.update(form.expert_tensors(prefix, layer, sizes))
    return table


def _floats(name: str, *shape: int) -> tuple[str, Expected]:
    return name, Expected(shape, _FLOAT)


def _fp8(name: str, outputs: int, inputs: int) -> Entries:
    yield f"{name}.weight", Expected((outputs, inputs), ("F8_E4M3",))
    blocks = (-(-outputs // _FP8_BLOCK), -(-inputs // _FP8_BLOCK))
    yield f"{name}.scale", Expected(blocks, ("F8_E8M0", "F32"))


def _output(prefix: str, sizes: Dimensions) -> Entries:
    yield _floats(f"{prefix}norm.weight", sizes.hidden)
    yield _floats(f"{prefix}hc_head_fn", sizes.streams, sizes.streams * sizes.hidden)
    yield _floats(f"{prefix}hc_head_base", sizes.streams)
    yield _floats(f"{prefix}hc_head_scale")


def _block(prefix: str, form: Format, sizes: Dimensions, *, hash_routed: bool) -> Entries:
    mixes = (2 + sizes.streams) * sizes.streams
    for part in ("attn", "ffn"):
        yield _floats(f"{prefix}{part}_norm.weight", sizes.hidden)
        yield _floats(f"{prefix}hc_{part}_fn", mixes, sizes.streams * sizes.hidden)
        yield _floats(f"{prefix}hc_{part}_base", mixes)
        yield _floats(f"{prefix}hc_{part}_scale", 3)
    yield from _attention(f"{prefix}attn.", form, sizes)
    yield _floats(f"{prefix}ffn.gate.weight", sizes.experts, sizes.hidden)
    if hash_routed:
        yield f"{prefix}ffn.gate.tid2eid", Expected((sizes.vocabulary, sizes.top_k), ("I64", "I32"))
    else:
        yield _floats(f"{prefix}ffn.gate.bias", sizes.experts)
    shared_width = sizes.expert_width * sizes.shared_experts
    yield from _fp8(f"{prefix}ffn.shared_experts.w1", shared_width, sizes.hidden)
    yield from _fp8(f"{prefix}ffn.shared_experts.w3", shared_width, sizes.hidden)
    yield from _fp8(f"{prefix}ffn.shared_experts.w2", sizes.hidden, shared_width)


def _attention(prefix: str, form: Format, sizes: Dimensions) -> Entries:
    all_heads, all_groups = sizes.heads * sizes.head_size, sizes.output_groups * sizes.output_rank
    yield _floats(f"{prefix}attn_sink", sizes.heads)
    yield _floats(f"{prefix}q_norm.weight", sizes.query_rank)
    yield _floats(f"{prefix}kv_norm.weight", sizes.head_size)
    yield from _fp8(f"{prefix}wq_a", sizes.query_rank, sizes.hidden)
    yield from _fp8(f"{prefix}wq_b", all_heads, sizes.query_rank)
    yield from _fp8(f"{prefix}wkv", sizes.head_size, sizes.hidden)
    if form.wo_a_is_fp8:
        yield from _fp8(f"{prefix}wo_a", all_groups, all_heads // sizes.output_groups)
    else:
        yield _floats(f"{prefix}wo_a.weight", all_groups, all_heads // sizes.output_groups)
    yield from _fp8(f"{prefix}wo_b", sizes.hidden, all_groups)


def _compression(prefix: str, ratio: int, sizes: Dimensions) -> Entries:
    if ratio:
        yield from _compressor(f"{prefix}compressor.", ratio, sizes.head_size, sizes.hidden)
    if ratio == 4:
        yield from _compressor(f"{prefix}indexer.compressor.", ratio, sizes.index_head_size, sizes.hidden)
        yield from _fp8(f"{prefix}indexer.wq_b", sizes.index_heads * sizes.index_head_size, sizes.query_rank)
        yield _floats(f"{prefix}indexer.weights_proj.weight", sizes.index_heads, sizes.hidden)


def _compressor(prefix: str, ratio: int, head_size: int, hidden: int) -> Entries:
    # At ratio 4 the windows overlap, so each token has a part in two of them.
    width = head_size * (2 if ratio == 4 else 1)
    yield _floats(f"{prefix}wkv.weight", width, hidden)
    yield _floats(f"{prefix}wgate.weight", width, hidden)
    yield _floats(f"{prefix}ape", ratio, width)
    yield _floats(f"{prefix}norm.weight", head_size)
