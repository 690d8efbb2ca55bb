"""Convert a flag's text to its value, as vLLM's parser does."""

import json
import re
from itertools import accumulate
from typing import Any

from sparkserve.flags.advice import FORK_ONLY as FORK_ONLY
from sparkserve.flags.advice import for_bad_json, for_key, for_value
from sparkserve.flags.advice import suggest as suggest
from sparkserve.flags.table import Flag

JSON_TYPES = ("json", "config", "json-or-text")
MAX_JSON_DEPTH = 30
"""A recipe has two levels above a flag's value, and 32 in all."""

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgt])", re.IGNORECASE)
_SI_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kMGT])|(\d+)([KMGT])i")
_STRING_OR_SIZE = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?[kKmMgGtT])\b')
_LARGEST = 2**64
_LORA_KEYS = {"name", "path"}
EXPECTED = {
    "bool": "true or false",
    "int": "a whole number, without separators",
    "float": "a number with a decimal point, such as 0.85",
    "size": "a whole number, such as 8192 or 8K",
    "si-size": "a whole number, such as 8192, 8k or 8Ki",
    "size-or-auto": "a whole number such as 32768 or 32K, or auto",
}


class BadValue(ValueError):
    """vLLM's parser would reject the value. `key` is the JSON key at fault, if one is."""

    def __init__(self, code: str, reason: str, fix: str, key: str = "") -> None:
        super().__init__(reason)
        self.code, self.reason, self.fix, self.key = code, reason, fix, key


def as_text(value: object) -> str:
    """A value as it is written on a command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def size(text: str) -> int:
    """Read a number with a size suffix.

    `8k` is 8000 and `8K` is 8192. Only the lower-case suffixes take a fraction.
    """
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        return int(text)
    number, suffix = match.groups()
    power = "kmgt".index(suffix.lower()) + 1
    return int(float(number) * 1000**power if suffix.islower() else int(number) * 1024**power)


def convert(flag: Flag, text: str) -> Any:
    if flag.nullable and text in ("", "None"):
        return None
    try:
        value = _convert(flag, text)
    except BadValue:
        raise
    except (ValueError, OverflowError):
        raise BadValue("bad-value", "has the wrong type", f"Give {EXPECTED[flag.type]}.") from None
    if isinstance(value, int) and abs(value) > _LARGEST:
        raise BadValue("bad-value", "is too large", "Give a smaller number.")
    if flag.choices and str(value) not in flag.choices:
        raise BadValue(
            "bad-choice",
            "is not one of its choices",
            for_value(flag.name, text) or suggest(text, flag.choices),
        )
    return value


def _convert(flag: Flag, text: str) -> Any:
    match flag.type:
        case "int":
            return int(text)
        case "float":
            return float(text)
        case "size-or-auto" if text.strip().lower() == "auto":
            return -1
        case "size" | "size-or-auto":
            return size(text)
        case "si-size":  # SGLang's: 1M is a million, and 1Mi is 1048576
            found = _SI_SIZE.fullmatch(text.strip())
            return size(text.lower() if found[1] else found[3] + found[4]) if found else int(text)
        case "keyword":
            return text.lower().replace("-", "_")
        case "json":
            return _json(text)
        case "json-or-text" if re.fullmatch(r"\s*\{.*\}\s*", text, re.DOTALL):
            return _json(text)
        case "config":
            return _config(flag, text)
        case "lora" if "=" not in text or "," in text:
            module = _json(text)
            if not isinstance(module, dict) or not module.keys() >= _LORA_KEYS:
                raise BadValue("bad-json", "does not describe a LoRA module", "Write it as name=path.")
    return text


def json_depth(text: str) -> int:
    """How deeply the text's brackets nest, outside its strings."""
    brackets = re.findall(r"[][{}]", re.sub(r'"(?:[^"\\]|\\.)*+"?', "", text))
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def _json(text: str) -> Any:
    if json_depth(text) > MAX_JSON_DEPTH:
        raise BadValue("bad-json", f"has over {MAX_JSON_DEPTH} levels", "Flatten it.")
    try:
        return json.loads(text)
    except ValueError as problem:
        reason = f"is not valid JSON ({getattr(problem, 'msg', 'a number is too long')})"
        raise BadValue("bad-json", reason, for_bad_json(text)) from None


def _config(flag: Flag, text: str) -> dict[str, Any]:
    """A configuration object, in which a bare number may carry a size suffix."""
    try:
        text = _STRING_OR_SIZE.sub(lambda found: str(size(found[1])) if found[1] else found[0], text)
    except (ValueError, OverflowError):
        raise BadValue(
            "bad-json", "holds a fraction with an upper-case suffix", "Use a whole number."
        ) from None
    value = _json(text)
    if not isinstance(value, dict):
        raise BadValue("bad-json", "is not a JSON object", """Write it like '{"key": "value"}'.""")
    for key in value:
        if flag.keys and key not in flag.keys:
            raise BadValue("unknown-json-key", f"has the unknown key {key!r}", for_key(key, flag.keys), key)
    return value
