"""Fill in a command's `{placeholders}`, by eugr's rules or by sparkrun's."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Any

from sparkserve.base.findings import refuse
from sparkserve.flags.values import as_text

MAX_LENGTH = 100_000

_ROUNDS = 10
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
_ESCAPED_OR_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_NAME = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")
# Stand-ins for braces that are text. YAML cannot hold either character unescaped.
_OPEN, _CLOSE = "\x01", "\x02"


def as_word(value: object) -> str:
    """As Python prints it, but a list or mapping as JSON, which is what a flag can read."""
    return as_text(value) if isinstance(value, dict | list) else str(value)


def fill_as_eugr(template: str, variables: Mapping[str, Any], where: str) -> str | None:
    """One pass of `str.format`, without its attribute access. None where that would fail or leave a name."""
    parts, length = [], 0
    try:
        for text, name, spec, conversion in Formatter().parse(template):
            parts.append(text)
            if name is None:
                continue
            if name not in variables or conversion or re.search(r"\d{4}|\{", spec or ""):
                return None
            word = format(variables[name], spec) if spec else as_word(variables[name])
            if variables.keys() & set(_NAME.findall(word)):
                return None
            parts.append(word)
            _check_length(length := length + len(word), where)
    except (ValueError, TypeError):
        return None
    return "".join(parts)


def fill_as_sparkrun(template: str, variables: Mapping[str, Any], where: str) -> tuple[str, list[str]]:
    """The text, and the names that have no value. Other braces are text, and defaults may name each other."""
    words = {name: _protect(as_word(value)) for name, value in variables.items()}
    text = _protect(template)
    for _ in range(_ROUNDS):
        _check_length(len(text) + sum(len(words.get(name, "")) for name in _PLACEHOLDER.findall(text)), where)
        before, text = text, _PLACEHOLDER.sub(lambda found: words.get(found[1], found[0]), text)
        if text == before:
            break
    code = "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#"))
    unknown = list(dict.fromkeys(_NAME.findall(code.replace("$" + _OPEN, "$"))))
    return text.replace(_OPEN, "{").replace(_CLOSE, "}"), unknown


def _protect(text: str) -> str:
    """Set aside the braces that are text. Doubled braces stand for one only in a text that has `{{`."""
    if "{{" not in text:
        return text
    return _ESCAPED_OR_PLACEHOLDER.sub(
        lambda found: {"{{": _OPEN, "}}": _CLOSE}.get(found[0], found[0]), text
    )


def _check_length(length: int, where: str) -> None:
    if length > MAX_LENGTH:
        message = f"the command grows past {MAX_LENGTH:,} characters as it is filled in ({where})"
        raise refuse("command-too-long", message, "Look for defaults that name each other in a circle.")
