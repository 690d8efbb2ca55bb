"""A recipe's own settings: the user's values over its defaults, with their types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sparkserve.base.entries import Entry, Source
from sparkserve.base.findings import Finding, error
from sparkserve.engines.vllm import VLLM
from sparkserve.flags.table import FlagTable, locked_table
from sparkserve.flags.values import BadValue, as_text, convert
from sparkserve.recipes.schema import Recipe, Scalar, Setting
from sparkserve.settings.general import FLAG_SETTINGS, Settings

_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class RecipeValues:
    """The values that a recipe's flags and variables are made from."""

    values: Mapping[str, Any]
    from_user: Mapping[str, Entry]
    """The user's entries that were accepted."""
    context: Mapping[str, Any]
    """What a template can name: `values`, the weights and the address."""
    findings: tuple[Finding, ...]


def recipe_values(
    recipe: Recipe, entries: Mapping[str, Entry], settings: Settings, table: FlagTable
) -> RecipeValues:
    values, from_user, findings = resolve_recipe_settings(recipe, entries, table)
    context = values | {
        "model": recipe.model.model_dump(),
        "BIND_ADDRESS": settings.BIND_ADDRESS,
        "PORT": settings.PORT,
    }
    if recipe.drafter:
        context["drafter"] = recipe.drafter.model_dump()
    return RecipeValues(values, from_user, context, tuple(findings))


def resolve_recipe_settings(
    recipe: Recipe, entries: Mapping[str, Entry], table: FlagTable
) -> tuple[dict[str, Any], dict[str, Entry], list[Finding]]:
    """Every setting's value, and the user's entries that were accepted."""
    declared = {name: recipe.setting(name) for name in recipe.settings}
    values: dict[str, Any] = {name: setting.default for name, setting in declared.items()}
    accepted: dict[str, Entry] = {}
    findings = []
    for name in (*FLAG_SETTINGS, *(name for name in declared if name not in FLAG_SETTINGS)):
        if (entry := entries.get(name)) is None:
            continue
        try:
            values[name] = _parse(entry, declared.get(name), table)
            accepted[name] = entry
        except ValueError as problem:
            findings.append(error("bad-setting", f"{entry} must be {problem}", _fix(entry, values.get(name))))
    return values, accepted, findings


def _fix(entry: Entry, default: Scalar | None) -> str:
    """What to write: the number that was meant where that is plain, or else the recipe's own value."""
    text, meant = entry.value.strip(), None
    if entry.name == "GPU_MEMORY_UTILIZATION":
        if share := re.fullmatch(r"(\d{1,2}) ?%|0,(\d+)", text):
            meant = f"{int(share[1]) / 100:g}" if share[1] else f"0.{share[2]}"
    elif entry.name in FLAG_SETTINGS and re.fullmatch(r"\d{1,3}([,. ]\d{3})+", text):
        meant = re.sub(r"\D", "", text)
    undo = "delete the line" if entry.source is Source.ENV_FILE else "leave it out"
    if meant is None and default is None:
        return f"Correct it, or {undo}."
    written = f"{entry.origin} " if entry.source is Source.OPTION else f"{entry.name}="
    return f"Write {written}{meant}" if meant else f"Write {written}{as_text(default)}, or {undo}."


def _parse(entry: Entry, setting: Setting | None, table: FlagTable) -> Scalar:
    text = entry.value.strip()
    value: Scalar
    if entry.name in FLAG_SETTINGS:
        value = _as_flag_value(text, FLAG_SETTINGS[entry.name], table)
    elif setting is None or isinstance(setting.default, str):
        value = text
    else:
        try:
            value = TypeAdapter(type(setting.default)).validate_python(text)
        except ValidationError:
            raise ValueError(_KINDS[type(setting.default)]) from None
    if setting is None:
        return value
    if setting.choices is not None and value not in setting.choices:
        raise ValueError(f"one of {', '.join(map(as_text, setting.choices))}")
    if isinstance(value, int | float):
        if setting.minimum is not None and not value >= setting.minimum:
            raise ValueError(f"at least {setting.minimum:g}")
        if setting.maximum is not None and not value <= setting.maximum:
            raise ValueError(f"at most {setting.maximum:g}")
    return value


def _as_flag_value(text: str, name: str, table: FlagTable) -> Scalar:
    flag = (table if table.engine is VLLM else locked_table()).spellings[name]  # one syntax for all engines
    try:
        value: Scalar | None = convert(flag, text)
    except BadValue as bad:
        raise ValueError(bad.fix.removeprefix("Give ").removesuffix(".")) from None
    if value is None:
        raise ValueError("a value, not None")
    return "auto" if flag.type == "size-or-auto" and value == -1 else value


# Earlier names.
resolve_tunables = resolve_recipe_settings
