"""Undo YAML's typing wherever a recipe, ours or a foreign one, expects text."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sparkserve.base.yamlfile import Document
from sparkserve.flags.as_typed import as_spelt, flag_named, for_flag, is_switch_word, takes_text
from sparkserve.flags.table import locked_table
from sparkserve.flags.values import as_text
from sparkserve.settings.general import FLAG_SETTINGS
from sparkserve.settings.rules import ENGINE_PREFIXES

_TAKE_WORDS = ("NCCL_DEBUG", "DISTRIBUTED_DEBUG", "_LEVEL", "_MODE", "_BACKEND", "_NAME", "_METHOD")
_TEXT_KEYS = ("revision", "model_revision", "version", "description", "name", "container")


def as_typed(document: Document) -> Document:
    if not isinstance(document.data, dict):
        return document
    return replace(document, data=_part(document.data, document.spelt))


def _part(data: Any, spelt: Any) -> Any:
    if isinstance(data, list):
        return list(map(_part, data, spelt))
    if not isinstance(data, dict):
        return data
    typed = {}
    for key, value in data.items():
        if key in ("args", "defaults", "env", "settings") and isinstance(value, dict):
            typed[key] = {
                name: _entry(key, name, item, spelt[key][name], data) for name, item in value.items()
            }
        elif key in _TEXT_KEYS and type(value) in (int, float):
            typed[key] = spelt[key]
        else:
            typed[key] = _part(value, spelt[key])
    return typed


def _entry(section: str, name: str, value: Any, text: Any, recipe: dict[str, Any]) -> Any:
    if section == "env":
        return value if is_switch_word(value, text) and _may_be_switch(name) else as_spelt(value, text)
    if section == "defaults" and is_switch_word(value, text) and f"{{{name}}}" in str(recipe.get("command")):
        return text
    if section != "settings":
        return for_flag(name, value, text, locked_table())
    if name in FLAG_SETTINGS and not isinstance(value, dict):
        return for_flag(FLAG_SETTINGS[name], value, text, locked_table())
    if not isinstance(value, dict):
        return as_spelt(value, text) if _used_as_text(name, value, recipe) else value
    choices = value.get("choices")
    words = isinstance(choices, list) and any(isinstance(choice, str) for choice in choices)
    bounded = value.keys() & {"minimum", "maximum"}
    if words or (not bounded and _used_as_text(name, value.get("default"), recipe)):
        return value | {key: as_spelt(value[key], text[key]) for key in value.keys() & {"default", "choices"}}
    return value


def _may_be_switch(variable: str) -> bool:
    """The engine and its libraries read 1 and 0, where a recipe may say yes and no."""
    return variable.startswith(ENGINE_PREFIXES) and not variable.endswith(_TAKE_WORDS)


def _used_as_text(setting: str, default: Any, recipe: dict[str, Any]) -> bool:
    """Whether the setting is only ever pasted into variables and flags that take text."""
    if setting in FLAG_SETTINGS:
        return takes_text(locked_table().spellings[FLAG_SETTINGS[setting]])
    if isinstance(default, str):
        return True
    pasted = re.compile(rf"\{{\{{\s*{re.escape(setting)}\s*\}}\}}")
    uses = [
        is_text and setting not in pasted.sub("", template)
        for template, is_text in _templates(recipe, isinstance(default, bool))
        if setting in template
    ]
    return bool(uses) and all(uses)


def _templates(recipe: dict[str, Any], switch: bool) -> Iterator[tuple[str, bool]]:
    """Each value that may name a setting, and whether text is expected in its place."""
    for section in ("args", "env"):
        for name, value in recipe[section].items() if isinstance(recipe.get(section), dict) else ():
            if section == "env":
                is_text = not (switch and _may_be_switch(name))
            else:
                is_text = (flag := flag_named(name, locked_table())) is not None and takes_text(flag)
            if "{{" in (template := as_text(value)):
                yield template, is_text
