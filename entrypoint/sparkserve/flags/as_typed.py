"""Give a YAML value the type that its flag expects, so that what was typed is what runs."""

import re
from typing import Any

from sparkserve.flags.table import Flag, FlagTable
from sparkserve.flags.values import JSON_TYPES

_SWITCH_KEY = re.compile(
    r"(^|_)(enabled?|disabled?|use|is|has|do|allow|enforce|force|skip|add|keep|trust|ignore|include|fuse"
    r"|thinking|think|truncate|normalize|causal|tie|bias|strict|verbose|debug|return|output|preserve|clear|drop"
    r"|low_effort|interleaved)(_|$)"
)
_NAME_KEY = re.compile(r"(^|_)(name|version|model|tag|id)$")
TEXT_KEY = re.compile(r"(^|_)(mode|level|type|format|backend|lang|language|locale|name|(?<!low_)effort)$")


def is_switch_word(value: Any, text: Any) -> bool:
    """Whether YAML made a switch of `yes`, `no`, `on` or `off`."""
    return isinstance(value, bool) and str(text).lower() not in ("true", "false")


def as_spelt(value: Any, text: Any) -> Any:
    """A value where text is expected. One that prints as it was typed stays, and so do true and false."""
    if isinstance(value, list):
        return list(map(as_spelt, value, text))
    if is_switch_word(value, text) or (type(value) in (int, float) and str(value) != text):
        return text
    return value


def flag_named(key: str, table: FlagTable) -> Flag | None:
    name = "--" + key.lstrip("-").replace("_", "-")
    return table.spellings.get(name) or table.spellings.get(key)


def takes_text(flag: Flag) -> bool:
    return flag.arity != 0 and flag.type in ("text", "keyword", "lora")


def for_flag(key: str, value: Any, text: Any, table: FlagTable) -> Any:
    """The value for the flag `key`. `text` is the same value with its scalars as they are spelt."""
    flag = flag_named(key.partition(".")[0], table)
    if "." in key or isinstance(value, dict) or (flag and flag.type in JSON_TYPES):
        return _in_json(key.rpartition(".")[2], value, text, flag)
    if flag is None:
        return value if isinstance(value, bool) else as_spelt(value, text)
    return as_spelt(value, text) if takes_text(flag) else value


def _is_name(key: str, number: float, text: str) -> bool:
    return bool(_NAME_KEY.search(key)) and str(number) != text


def _in_json(key: str, value: Any, text: Any, flag: Flag | None) -> Any:
    """Numbers stay numbers, but for a name or a revision. `yes` and `no` are switches only where one fits."""
    if isinstance(value, dict):
        return {inner: _in_json(str(inner), item, text[inner], flag) for inner, item in value.items()}
    if isinstance(value, list):
        return [_in_json(key, item, spelt, flag) for item, spelt in zip(value, text, strict=True)]
    if type(value) in (int, float) and (key.endswith("revision") or _is_name(key, value, text)):
        return text
    kind = flag.key_values.get(key) if flag else None
    switch = kind == "bool" if kind else _SWITCH_KEY.search(key) and not TEXT_KEY.search(key)
    return text if is_switch_word(value, text) and not switch else value
