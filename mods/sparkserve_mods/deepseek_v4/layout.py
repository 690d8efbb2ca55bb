"""Every tensor that a checkpoint must hold: its name, shape and dtypes. Needs neither torch nor vLLM."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparkserve.weights.headers import TensorInfo
from sparkserve_mods.deepseek_v4.dimensions import Dimensions, Drafter, Vision
from sparkserve_mods.shards import Slot as Slot

DRAFTER_PREFIX = "mtp."

_FP8_BLOCK = 128
_MXFP4_GROUP = 32
_FLOAT = ("BF16", "F32", "F16")


class Expected(NamedTuple):
    shape: tuple[int, ...]
    """Empty for a single number, which may also be stored with shape `[1]`."""
    dtypes: tuple[str, ...]
    """As safetensors spells them."""
    slot: Slot | None = None
    """Set for routed experts, which we place. vLLM places all other tensors."""
    start: int = 0
    """The first of the expert's channels that a slice holds."""
    copy_of: str | None = None
    """Set where every slice repeats a tensor: the name of the first. All must be equal."""
    rows: tuple[int, ...] | None = None
    """Set where only these rows are loaded. Without any, the tensor is only checked."""


Entries = Iterator[tuple[str, Expected]]


def _no_reason(name: str, shape: tuple[int, ...], expected: Expected) -> None:
    """Not a lambda, because vLLM pickles a format with its configuration."""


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
    explain: Callable[[str, tuple[int, ...], Expected], str | None] = _no_reason
    """From a tensor with a wrong shape to the likely reason."""
    mxfp4_drafter: bool = False
    """Whether the drafter's experts are as DeepSeek released them, and not like the target's."""
    fit: Callable[["Format", Mapping[str, Any], Mapping[str, TensorInfo]], "Format"] | None = None

    def fitted(self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> "Format":
        """The format as one checkpoint's `config.json` and headers vary it. Raises `ConfigError`."""
        return self.fit(self, config, tensors) if self.fit else self


def _mxfp4_experts(prefix: str, layer: int, sizes: Dimensions) -> Entries:
    widening = (sizes.expert_width, sizes.hidden)
    for expert in range(sizes.experts):
        for matrix, (outputs, inputs), stem, within, axis in (
            ("w1", widening, "w13", (expert, 0), 0),
            ("w3", widening, "w13", (expert, 1), 0),
            ("w2", widening[::-1], "w2", (expert,), 1),
        ):
            name = f"{prefix}ffn.experts.{expert}.{matrix}"
            codes, scales = (Slot(layer, f"{stem}_{field}", within, axis) for field in ("codes", "scales"))
            yield f"{name}.weight", Expected((outputs, inputs // 2), ("I8", "U8"), codes)
            yield f"{name}.scale", Expected((outputs, inputs // _MXFP4_GROUP), ("F8_E8M0", "U8"), scales)


RELEASED = Format(
    quant_method="deepseek_v4_fp8",
    fixed_settings={"weight_block_size": [128, 128], "activation_scheme": "dynamic"},
    expert_tensors=_mxfp4_experts,
    has_drafter=True,
    wo_a_is_fp8=True,
    mxfp4_drafter=True,
)
"""DeepSeek's own checkpoints, of which the mods load only the drafter."""


def layer_experts(form: Format, sizes: Dimensions, number: int) -> Entries:
    """The routed experts' tensors of one layer. The drafter's layers are numbered after the target's."""
    if (own := number - len(sizes.compression)) < 0:
        return form.expert_tensors(f"model.layers.{number}.", number, sizes)
    experts = _mxfp4_experts if form.mxfp4_drafter else form.expert_tensors
    return experts(f"{DRAFTER_PREFIX}{own}.", own, sizes)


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
        table.update(layer_experts(form, sizes, layer))
    if sizes.vision:
        table.update(_vision(sizes.vision, sizes.hidden))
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
        table.update(layer_experts(form, sizes, len(sizes.compression) + layer))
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
    # With a vision tower, hash layers have this bias too, and do not use it.
    if sizes.vision or not hash_routed:
        yield _floats(f"{prefix}ffn.gate.bias", sizes.experts)
    if sizes.vision:
        yield _floats(f"{prefix}ffn.gate.bias_vl", sizes.experts)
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


def _vision(tower: Vision, hidden: int) -> Entries:
    yield from _biased("vision.patch_embed.proj", tower.hidden, 3 * tower.patch**2)
    for layer in range(tower.layers):
        prefix = f"vision.blocks.{layer}."
        yield _floats(f"{prefix}norm1.weight", tower.hidden)
        yield from _biased(f"{prefix}attn.wqkv", 3 * tower.hidden, tower.hidden)
        yield from _biased(f"{prefix}attn.wo", tower.hidden, tower.hidden)
        yield _floats(f"{prefix}norm2.weight", tower.hidden)
        yield _floats(f"{prefix}mlp.w1.weight", 2 * tower.inner, tower.hidden)
        yield _floats(f"{prefix}mlp.w2.weight", tower.hidden, tower.inner)
    yield _floats("vision.norm.weight", tower.hidden)
    yield from _biased("aligner.w1", hidden, tower.hidden * tower.merge**2)
    yield from _biased("aligner.w2", hidden, hidden)
    for marker in ("start", "end", "newline", "pad"):
        yield _floats(f"image_{marker}", hidden)


def _biased(name: str, outputs: int, inputs: int) -> Entries:
    yield _floats(f"{name}.weight", outputs, inputs)
    yield _floats(f"{name}.bias", outputs)
