"""One source's flags (a recipe's mapping, or words) as checked arguments, each flag once."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, Refusal, error, refuse, warning
from sparkserve.base.yamlfile import load_yaml
from sparkserve.flags.as_typed import for_flag
from sparkserve.flags.table import Flag, FlagTable
from sparkserve.flags.values import FORK_ONLY, JSON_TYPES, BadValue, as_text, convert
from sparkserve.flags.words import MAX_WORDS, Argument, matches, pasted_punctuation, split_words, unknown_flag

Layer = dict[str, Argument]

_DROPPED_CHOICES = {("--linear-backend", "exllama")}
"""An earlier lock's vLLM took these. Stored recipes and `.env` files that name one get vLLM's own choice."""


def from_words(
    words: Sequence[str], origin: str, table: FlagTable, folder: Path
) -> tuple[Layer, list[Finding]]:
    """Read flags from command-line words. `folder` is where a relative `--config` file is looked for."""
    arguments, findings = split_words(words, origin, table)
    layer, problems = _collect(arguments, table, folder)
    return layer, findings + problems


def from_mapping(
    mapping: Mapping[str, Any], where: Callable[[str], str], table: FlagTable, folder: Path | None
) -> tuple[Layer, list[Finding]]:
    """Read flags from a mapping. A list is several values, unless the flag takes JSON; null is no flag."""
    if len(mapping) > MAX_WORDS:
        message = f"there are over {MAX_WORDS:,} flags ({where(next(iter(mapping)))})"
        return {}, [error("too-many-arguments", message, "Check that this is the right file.")]
    arguments: list[Argument] = []
    findings: list[Finding] = []
    for key, value in mapping.items():
        if value is None:
            continue
        try:
            argument, problems = _from_item(key, value, where(key), table)
        except Refusal as refusal:
            findings += refusal.findings
            continue
        arguments += argument
        findings += problems
    layer, problems = _collect(arguments, table, folder)
    return layer, findings + problems


def long_name(key: str) -> str:
    return key if key.startswith("-") else f"--{key}"


def merge_json(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merge_json(old.get(key), value) for key, value in new.items()}
    return old + new if isinstance(old, list) and isinstance(new, list) else new


def check_values(argument: Argument, table: FlagTable) -> list[Finding]:
    """What vLLM's parser would reject."""
    findings = []
    for text in argument.values:
        try:
            convert(argument.flag, text)
        except BadValue as bad:
            # Another vLLM may know more choices, keys and forms, but its numbers and JSON are the same.
            meant_as_json = bad.code == "bad-json" and text.lstrip().startswith(("{", "["))
            sure = table.exact or meant_as_json or bad.code == "bad-value"
            message = f"{argument} {bad.reason} ({argument.origin})"
            fix = FORK_ONLY.get(bad.key, bad.fix) if sure else bad.fix
            findings.append((error if sure else warning)(bad.code, message, fix))
    return findings


def _from_item(key: str, value: Any, origin: str, table: FlagTable) -> tuple[list[Argument], list[Finding]]:
    if pasted := pasted_punctuation([key, long_name(key)], origin):
        raise Refusal(pasted)
    name = long_name(key)
    if "." in name:
        return split_words([f"{name}={as_text(value)}"], origin, table)
    candidates, findings = matches(name, table), []
    if len(candidates) == 1:
        flag = table.spellings[candidates[0]]
    else:
        name = name.replace("_", "-")
        given = value if isinstance(value, list) else [] if isinstance(value, bool) else [value]
        findings.append(unknown_flag(name, origin, table, list(map(as_text, given))))
        if candidates and table.exact:
            return [], findings
        flag = Flag(name, 0 if isinstance(value, bool) else "*", type="unknown")

    if flag.arity == 0 or (flag.arity == "?" and isinstance(value, bool)):
        if not isinstance(value, bool):
            raise refuse("bad-value", f"{flag.name} is a switch ({origin})", f"Write {key}: true, or false.")
        on = value != bool(set(candidates) & set(flag.negations))
        return [Argument(flag, (), origin, on)] if on or flag.negations else [], findings
    if isinstance(value, bool):
        raise refuse(
            "bad-value", f"{flag.name} needs a value, not a switch ({origin})", "Put the text in quotes."
        )
    several = isinstance(value, list) and flag.type not in JSON_TYPES
    values = tuple(map(as_text, value)) if several else (as_text(value),)
    if not values or (len(values) > 1 and flag.arity == 1 and not flag.repeats):
        raise refuse("bad-value", f"{flag.name} cannot take {len(values)} values ({origin})", "Give it one.")
    if len(values) > 1 and any(text.startswith("-") and not text[1:].isdigit() for text in values):
        raise refuse(
            "bad-value", f"a value of {flag.name} would be read as a flag ({origin})", "Remove its dash."
        )
    if pasted := pasted_punctuation([f"{flag.name}={text}" for text in values], origin):
        raise Refusal(pasted)
    return [Argument(flag, values, origin)], findings


def combined(earlier: Argument, later: Argument) -> Argument | None:
    """Two uses of one flag as one, or None where vLLM would keep only one of them."""
    if earlier.dotted and later.dotted:
        merged = merge_json(json.loads(earlier.values[0]), json.loads(later.values[0]))
        return replace(later, values=(json.dumps(merged),))
    return replace(later, values=earlier.values + later.values) if later.flag.repeats else None


def _is_dropped(argument: Argument, table: FlagTable) -> bool:
    value = "".join(argument.values).lower()
    return table.locked and table.exact and (argument.name, value) in _DROPPED_CHOICES


def _collect(
    arguments: Iterable[Argument], table: FlagTable, folder: Path | None
) -> tuple[Layer, list[Finding]]:
    layer: Layer = {}
    findings: list[Finding] = []
    for argument in arguments:
        if _is_dropped(argument, table):
            message = f"{argument} is left out: vLLM {table.vllm} no longer has it ({argument.origin})"
            findings.append(warning("dropped-choice", message, "Remove it; vLLM chooses for itself."))
            continue
        earlier = layer.get(argument.name)
        if earlier and (both := combined(earlier, argument)):
            argument = both
        elif earlier:
            message = f"{argument.name} is given twice, as {earlier} and as {argument} ({argument.origin})"
            findings.append(error("duplicate-flag", message, "Keep one; vLLM would silently drop the other."))
        layer[argument.name] = argument
    config = layer.pop("--config", None)
    for argument in layer.values():
        findings += check_values(argument, table)
        if any(not text.strip() for text in argument.values):
            message = f"{argument.name} has an empty value ({argument.origin})"
            findings.append(error("empty-value", message, "Give it a value, or remove the flag."))
    if config is not None:
        from_file, problems = _read_config(config, table, folder)
        layer, findings = from_file | layer, findings + problems
    return layer, findings


def _read_config(config: Argument, table: FlagTable, folder: Path | None) -> tuple[Layer, list[Finding]]:
    """Read a `--config` file's flags into the plan, so that the engine never needs the file."""
    name = config.values[0]
    try:
        if folder is None:
            raise refuse(
                "bad-config", f"a --config file names another ({config.origin})", "Join the two files."
            )
        if not name.endswith((".yaml", ".yml")):
            raise refuse("bad-config", f"{config} is not a .yaml file ({config.origin})", "Name a YAML file.")
        document = load_yaml(read_text(folder / name, f"{name} (--config in {config.origin})"), name)
        if not isinstance(document.data, dict) or not all(isinstance(key, str) for key in document.data):
            raise refuse("bad-config", f"{name} is not a mapping of flags", "Write lines like `seed: 1`.")
    except Refusal as refusal:
        return {}, list(refusal.findings)
    mapping = {key: for_flag(key, value, document.spelt[key], table) for key, value in document.data.items()}
    return from_mapping(mapping, lambda key: f"{document.where(key)}, from {config.origin}", table, None)
