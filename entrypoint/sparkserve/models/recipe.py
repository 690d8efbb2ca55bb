"""Write a recipe for a model that has none, with the reason for each choice."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from sparkserve.base.console import format_size
from sparkserve.base.yamlfile import Dumper
from sparkserve.models import fit, footprint
from sparkserve.models.description import Description
from sparkserve.models.kv_cache import BATCHED_TOKENS, UnknownLayout, cache_of
from sparkserve.models.parsers import chats, choose_parsers
from sparkserve.plan.adapt import on_cpu
from sparkserve.plan.sizes import GIB
from sparkserve.recipes.mods import CPU_MOD
from sparkserve.recipes.schema import Recipe
from sparkserve.weights.quantization import mod_providing

_SPARE = 7 * GIB
"""Beyond `footprint.WORKING`. One owner's log leaves 8.7 GiB of the share to neither weights nor cache."""
_STREAMS = 4
_USEFUL_CONTEXT = 8192
_UNKNOWN_LAYOUT_CACHE = 32 * GIB
_PIECE_TOKENS = 2048
_CPU_CONTEXT = 8192
_CAPABLE_BYTES = 6 * 10**9
"""Three billion weights of 16 bits. Smaller models often fail the checks that need skill."""


@dataclass(frozen=True)
class Line:
    section: str
    """The top-level key that it is under, or none."""
    key: str
    value: Any
    """None leaves the key out, and keeps the reason."""
    reason: str = ""

    def __str__(self) -> str:
        value = yaml.dump([self.value], Dumper=Dumper, default_flow_style=True, width=2**30).strip()[1:-1]
        if self.value is None:
            return f"# no {self.key}: {self.reason}"
        return f"{self.key}: {value}" + (f"  # {self.reason}" if self.reason else "")


def recipe_lines(
    model: Description, name: str, *, cpu: bool = False, nodes: Sequence[int] = (1,)
) -> list[Line]:
    """Choose all that a recipe says. It takes the first count of `nodes` that holds the model."""
    return [
        Line("", "format", 1),
        *_weights(model),
        *(_on_cpu(model) if cpu else _on_sparks(model, nodes)),
        *([] if cpu else _for_its_format(model)),
        *([] if model.commit else [Line("args", "served-model-name", name)]),
        *(_for_generating(model) if model.task == "generate" else _for_pooling(model)),
    ]


def recipe_text(lines: Sequence[Line]) -> str:
    """The YAML, with the keys in the order of the format's description."""
    text = []
    for key in Recipe.model_fields:
        text += [str(line) for line in lines if not line.section and line.key == key]
        if under := [f"  {line}" for line in lines if line.section == key]:
            text += [f"{key}:", *under]
    return "\n".join(text) + "\n"


def _weights(model: Description) -> Iterator[Line]:
    yield Line("model", "repo", model.name)
    if model.commit:
        yield Line("model", "revision", model.commit, "pinned, so that the weights cannot change")
    size = max(float(f"{model.weights_bytes / 1e9:.4g}"), 0.001)
    yield Line("model", "size_gb", size, "from the file list")
    facts = {
        "architecture": model.config.architecture,
        "heads": model.config.heads,
        "max_context": model.max_context(),
    }
    yield from (Line("model", key, value) for key, value in facts.items() if value)


def _for_its_format(model: Description) -> Iterator[Line]:
    method = model.config.quantization.get("quant_method")
    if isinstance(method, str) and (mod := mod_providing(method)):
        yield Line("", "mods", [mod], f"its weights are in {method}, which vLLM alone cannot read")
        yield Line("args", "dtype", "bfloat16", "the mod's kernels take no other activations")


def _on_sparks(model: Description, counts: Sequence[int]) -> Iterator[Line]:
    sizing = fit.of_model(model)
    possible = [count for count in counts if sizing.splits(count)] or list(counts)
    useful = min(_USEFUL_CONTEXT, sizing.limit or _USEFUL_CONTEXT)
    roomy = (count for count in possible if _holds(sizing, count, useful))
    nodes = next(roomy, possible[-1])
    if nodes > 1:
        reason = f"the weights take {format_size(sizing.weights or 0)}"
        yield Line("", "nodes", nodes, reason)
        yield Line("settings", "TENSOR_PARALLEL_SIZE", nodes)

    longest, cache = sizing.longest(nodes, spare=_SPARE), sizing.cache(nodes)
    if longest and cache:
        context = longest if longest == sizing.limit else longest // 1024 * 1024 or longest
        reason = "the model's limit" if longest == sizing.limit else "the longest that fits"
        wanted, purpose = _STREAMS * cache.bytes_for(context), f"up to {_STREAMS} full contexts"
        yield Line("settings", "MAX_MODEL_LEN", context, reason)
    else:
        why = sizing.unknown_layout or ("no limit is stated" if longest is None else "memory is short")
        yield Line("settings", "MAX_MODEL_LEN", "auto", f"vLLM takes the longest that fits, as {why}")
        wanted, purpose = _UNKNOWN_LAYOUT_CACHE, f"up to {format_size(_UNKNOWN_LAYOUT_CACHE)} of cache"
    needed = (sizing.weights or 0) // nodes + footprint.WORKING + _SPARE + wanted
    share = min(math.ceil(needed / footprint.SPARK_BYTES * 100) / 100, fit.LARGEST_SHARE)
    reason = f"the weights and {purpose}" if wanted else "the weights and vLLM's own work"
    yield Line("settings", "GPU_MEMORY_UTILIZATION", share, reason)
    if model.task == "generate":
        yield Line("settings", "MAX_NUM_SEQS", 16)
        yield Line("settings", "MAX_NUM_BATCHED_TOKENS", BATCHED_TOKENS)
        yield Line("", "warmup", ["sampling"])
    if model.task == "generate" and (sizing.limit or 0) > _PIECE_TOKENS:
        reason = "while others are being answered, a long prompt is read in small pieces"
        yield Line("args", "long-prefill-token-threshold", _PIECE_TOKENS, reason)
        yield Line("args", "prefill-schedule-interval", 4, "and only in every fourth step")


def _holds(sizing: fit.Sizing, nodes: int, context: int) -> bool:
    longest = sizing.longest(nodes)
    return longest is None or longest >= context


def _on_cpu(model: Description) -> Iterator[Line]:
    limit = model.max_context()
    context = min(limit or _CPU_CONTEXT, _CPU_CONTEXT)
    yield Line("", "device", "cpu")
    yield Line("", "mods", [CPU_MOD])
    reason = "the model's limit" if context == limit else "a CPU reads a long prompt slowly"
    yield Line("settings", "MAX_MODEL_LEN", context, reason)
    yield Line("settings", "MAX_NUM_SEQS", 16)
    usual = on_cpu(Recipe.model_validate({"format": 1, "model": {"repo": model.name}}), solo=True)
    args = {key: Line("args", key, value) for key, value in usual.args.items()}
    try:
        # A quarter more, as the CPU's blocks are larger than a GPU's and one is always kept empty.
        needed = cache_of(model.config, width=4).bytes_for(context + 256) * 5 // 4
    except UnknownLayout:
        pass  # the engine's usual size stays, and vLLM checks it
    else:
        key, size = "kv-cache-memory-bytes", f"{max(math.ceil(needed / 2**20), 64)}M"
        args[key] = replace(args[key], value=size, reason="one full context" if needed else "")
    yield from args.values()
    yield from (Line("env", key, value) for key, value in usual.env.items())


def _for_pooling(model: Description) -> Iterator[Line]:
    if model.task == "embed":
        by_modules = model.has("modules.json")
        reason = "it has Sentence Transformers' modules.json" if by_modules else "its architecture embeds"
        yield Line("args", "runner", "pooling", reason)
        yield Line("", "capabilities", ["embedding"])
    elif model.task == "classify" and model.config.labels == 1:
        yield Line("args", "runner", "pooling", "it gives a pair of texts one score")
        yield Line("", "capabilities", ["rerank"])
    else:
        yield Line("args", "runner", "pooling", "its architecture scores its input, and writes no text")


def _for_generating(model: Description) -> Iterator[Line]:
    yield Line("args", "enable-prompt-tokens-details", True)
    if not chats(model):
        yield Line("", "capabilities", ["completion"], "it has no chat template, so it only continues text")
        return
    parsers = choose_parsers(model)
    yield Line("args", "tool-call-parser", parsers.tools.parser, parsers.tools.reason)
    if parsers.tools.parser:
        yield Line("args", "enable-auto-tool-choice", True)
    yield Line("args", "reasoning-parser", parsers.reasoning.parser, parsers.reasoning.reason)
    if parsers.reasoning.parser == "qwen3" and not parsers.thinks_unasked:
        reason = "the template's own default, which the parser does not assume"
        yield Line("args", "default-chat-template-kwargs", {"enable_thinking": False}, reason)
    stored = model.weights_bytes * 2 if model.config.quantization else fit.of_model(model).weights or 0
    skilled = stored >= _CAPABLE_BYTES
    able = {
        "chat": True,
        "knowledge": skilled,
        "tools": skilled and parsers.tools.parser,
        "reasoning": parsers.reasoning.parser and parsers.thinks_unasked,
        "json-schema": True,
        "recall": skilled,
    }
    reason = "by its size and its parsers" if skilled else "it is too small for the checks that need skill"
    yield Line("", "capabilities", [name for name, has in able.items() if has], reason)
