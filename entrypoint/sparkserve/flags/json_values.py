"""What is wrong inside a flag's JSON. vLLM's parser lets much of it pass, and the engine fails later."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from sparkserve.base.entries import clip
from sparkserve.flags.advice import for_key, for_value, near_typo, suggest
from sparkserve.flags.as_typed import TEXT_KEY
from sparkserve.flags.table import Flag
from sparkserve.flags.values import EXPECTED

Problem = tuple[str, str]
"""What is wrong, and the fix."""

_TYPES: dict[str, Any] = {"int": int, "positive": PositiveInt, "float": float, "bool": bool, "list": list}
_EXPECTED = EXPECTED | {"positive": "a whole number above 0", "list": "a list, such as [1, 2]"}
_SAMPLING = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, inf),
    "min_p": (0, 1),
    "repetition_penalty": (0, inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "max_new_tokens": (1, inf),
}
_MODEL_NUMBERS = (
    *("max_position_embeddings", "original_max_position_embeddings", "factor", "rope_theta", "rms_norm_eps"),
    *("num_hidden_layers", "num_experts_per_tok", "sliding_window"),
)
_ROPE_TYPES = (
    "default",
    "linear",
    "dynamic",
    "yarn",
    "longrope",
    "llama3",
    "mrope",
    "deepseek_yarn",
    "proportional",
)
_FREE_FORM = ("--hf-overrides", "--default-chat-template-kwargs", "--mm-processor-kwargs")
NEEDS_OBJECT = (*_FREE_FORM, "--override-generation-config", "--limit-mm-per-prompt", "--speculative-config")


def wrong_keys(
    flag: Flag, value: Mapping[str, Any], more: Sequence[str] = (), moe_backends: Sequence[str] = ()
) -> Iterator[Problem]:
    """Each value in a flag's JSON that its key cannot take. `more` are names that mods add."""
    kinds = {**({"moe_backend": moe_backends} if moe_backends and flag.key_values else {}), **flag.key_values}
    yield from _wrong(kinds, value, more)
    if flag.name == "--override-generation-config":
        yield from _wrong_sampling(value)
    elif flag.name == "--limit-mm-per-prompt":
        for key, item in value.items():
            if not (isinstance(item, Mapping) or (isinstance(item, int) and item >= 0)):
                yield f"has no count for {clip(key, 80)}", "Give a whole number, without quotes."
    elif flag.name == "--hf-overrides":
        yield from _wrong_overrides(value)
    elif flag.name == "--speculative-config":
        least, most = value.get("prompt_lookup_min"), value.get("prompt_lookup_max")
        if isinstance(least, int) and isinstance(most, int) and least > most:
            yield "has a prompt_lookup_min above its prompt_lookup_max", "Swap the two."
        if str(value.get("model")).startswith(("http://", "https://")):
            yield "has a page's address as its model", "Write ORG/NAME."


def _wrong_sampling(value: Mapping[str, Any]) -> Iterator[Problem]:
    """The server starts with these, and then refuses every request that leaves them at their default."""
    for key, (least, most) in _SAMPLING.items():
        if isinstance(item := value.get(key), str):
            yield f"has text for {key}", "Give a number, without quotes."
        elif isinstance(item, int | float) and not least <= item <= most:
            wanted = f"at least {least}" if most == inf else f"from {least} to {most}"
            yield f"has {key} out of its range", f"Give a number that is {wanted}."


def _wrong_overrides(value: Mapping[str, Any]) -> Iterator[Problem]:
    for key, item in value.items():
        if isinstance(item, Mapping):
            yield from _wrong_overrides(item)
        elif key in _MODEL_NUMBERS and isinstance(item, str):
            yield f"has text for {key}", "Give a number, without quotes."
        elif key == "architectures" and not isinstance(item, list | None):
            yield "has the wrong type for architectures", 'Give a list, such as ["Qwen3ForCausalLM"].'
        # Only a near typo, since a model may bring a type of its own.
        elif key == "rope_type" and (guess := near_typo(str(item).lower(), _ROPE_TYPES)) not in (None, item):
            yield f"has the unknown rope_type {clip(str(item), 80)!r}", f"Did you mean {guess}?"


def ignored_keys(flag: Flag, value: Any) -> Iterator[Problem]:
    """Each key that is meant as a sampling default, and that vLLM passes over in silence."""
    if flag.name == "--override-generation-config" and isinstance(value, Mapping):
        for key in sorted(value.keys() - _SAMPLING.keys()):
            if meant := "max_new_tokens" if key == "max_tokens" else near_typo(key, _SAMPLING):
                yield f"has the key {key!r}, which vLLM does not read there", f"Did you mean {meant}?"


def _wrong(kinds: Mapping[str, Any], value: Mapping[str, Any], more: Sequence[str]) -> Iterator[Problem]:
    for key, item in value.items():
        kind = kinds.get(key.replace("-", "_"), "any")
        if kind == "any" or item is None:
            continue
        if isinstance(kind, str):
            try:
                TypeAdapter(_TYPES[kind]).validate_python(item)
            except ValidationError:
                yield f"has the wrong type for {key}", f"Give {_EXPECTED[kind]}."
        elif not isinstance(kind, Mapping):
            yield from _wrong_name(key, item, [*kind, *more])
        elif isinstance(item, Mapping):
            for inner in sorted(item.keys() - kind.keys()):
                yield f"has the unknown key {clip(inner, 80)!r} in {key}", for_key(inner, kind)
            yield from _wrong(kind, item, more)


def _wrong_name(key: str, item: Any, names: Sequence[str]) -> Iterator[Problem]:
    of_enum = names[0].isupper()  # which takes its members' numbers too
    if (isinstance(item, str) and of_enum) or key.endswith("backend"):
        spelt = str(item).lower().replace("-", "_")
        known = spelt in ("auto", *(name.lower().replace("-", "_") for name in names))
    else:
        known = of_enum or item in names
    if not known and "." not in (text := str(item)):  # a dotted name is a class of the user's
        yield f"has the unknown {key} {clip(text, 80)!r}", for_value(key, text) or suggest(text, names)


def missing_keys(speculation: Mapping[str, Any]) -> Iterator[Problem]:
    """What `--speculative-config` lacks, where no checkpoint can supply it."""
    given = {key.replace("-", "_"): item for key, item in speculation.items() if item is not None}
    if given and not given.keys() & {"method", "model", "subfolder"}:
        yield "names neither a method nor a model", 'Add one, such as "method": "mtp" or "method": "ngram".'
    if given.get("method") == "draft_model" and not given.keys() & {"model", "subfolder"}:
        yield "names no draft model", 'Add "model": "ORG/NAME".'
    if given.get("method") == "ngram" and "num_speculative_tokens" not in given:
        yield "lacks num_speculative_tokens", 'Add "num_speculative_tokens": 3.'
    if "tensor_parallel_size" in given:
        yield "has tensor_parallel_size, which vLLM refuses there", "Write draft_tensor_parallel_size."


def false_as_text(flag: Flag, value: Any) -> Iterator[Problem]:
    """Each `"false"`, `"no"` or `"off"` that a template or a model would take for true."""
    for key, item in value.items() if flag.name in _FREE_FORM and isinstance(value, Mapping) else ():
        if isinstance(item, Mapping):
            yield from false_as_text(flag, item)
        elif isinstance(item, str) and item.lower() in ("false", "no", "off") and not TEXT_KEY.search(key):
            reason = f"gives {clip(key, 80)} the text {item!r}, which counts as true where a switch is read"
            yield reason, "If it is a switch, write false, without quotes."
