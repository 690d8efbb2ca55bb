"""What is wrong inside a flag's JSON. vLLM's parser lets much of it pass, and the engine fails later."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from sparkserve.base.entries import clip
from sparkserve.flags.advice import for_key, for_value, suggest
from sparkserve.flags.as_typed import TEXT_KEY
from sparkserve.flags.table import Flag
from sparkserve.flags.values import EXPECTED

Problem = tuple[str, str]
"""What is wrong, and the fix."""

_TYPES: dict[str, Any] = {"int": int, "positive": PositiveInt, "float": float, "bool": bool, "list": list}
_EXPECTED = EXPECTED | {"positive": "a whole number above 0", "list": "a list, such as [1, 2]"}
_NUMBERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")
_FREE_FORM = ("--hf-overrides", "--default-chat-template-kwargs", "--mm-processor-kwargs")
NEEDS_OBJECT = (*_FREE_FORM, "--override-generation-config", "--limit-mm-per-prompt", "--speculative-config")


def wrong_keys(
    flag: Flag, value: Mapping[str, Any], more: Sequence[str] = (), moe_backends: Sequence[str] = ()
) -> Iterator[Problem]:
    """Each value in a flag's JSON that its key cannot take. `more` are names that mods add."""
    kinds = {**({"moe_backend": moe_backends} if moe_backends and flag.key_values else {}), **flag.key_values}
    yield from _wrong(kinds, value, more)
    if flag.name == "--override-generation-config":
        for key in _NUMBERS:
            if isinstance(value.get(key), str):
                yield f"has text for {key}", "Give a number, without quotes."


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
