"""What a name that nothing reads was meant to be. A guess is made only where the value fits it."""

import re
import shlex
from collections.abc import Collection
from dataclasses import replace

from sparkserve.base.entries import Entry, clip, shown
from sparkserve.base.findings import nearest
from sparkserve.flags.advice import (
    flag_of_variable,
    for_removed_variable,
    for_value,
    near_typo,
    renamed_flag,
    renamed_value,
    suggest,
)
from sparkserve.flags.table import FlagTable
from sparkserve.flags.words import fits
from sparkserve.settings.general import FLAG_SETTINGS, Settings, read_settings
from sparkserve.settings.supervision import Supervision

ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

_ADD = "In its place, add `{}` to EXTRA_VLLM_ARGS, or to the recipe's args if they have that flag."
_SHARE = re.compile(r"0?\.\d+")
_NOT_BY_FLAG = {
    "--host": "Use BIND_ADDRESS.",
    "--model": "Use RECIPE or MODEL_PATH.",
    **dict.fromkeys(
        ("--master-addr", "--nnodes", "--node-rank", "--headless"), "List the nodes in CLUSTER_NODES."
    ),
}


def suits_variable(name: str, value: str, table: FlagTable) -> bool:
    """False where vLLM would stop on this value of its variable."""
    if choices := table.variable_choices.get(name):
        return {part.strip() for part in value.lower().split(",")} <= {"", *map(str.lower, choices)}
    return name not in table.integer_variables or bool(re.fullmatch(r"\s*[-+]?\d+(_\d+)*\s*", value))


def for_unsuited_value(entry: Entry, table: FlagTable) -> str:
    """The fix for a value on which vLLM would stop."""
    if choices := table.variable_choices.get(entry.name):
        return suggest(entry.value.strip(), choices)
    meant = {**dict.fromkeys(ON, "1"), **dict.fromkeys(OFF, "0")}.get(entry.value.strip().lower())
    return f"Write {entry.name}={meant}" if meant else "Give a whole number."


def meant_setting(entry: Entry, settings: Collection[str], table: FlagTable, cutoff: float) -> str | None:
    guess = nearest(entry.name.upper(), settings, cutoff)
    return guess if guess and suits_setting(guess, entry, table) else None


def suits_setting(name: str, entry: Entry, table: FlagTable) -> bool:
    """Whether the setting `name` takes this entry's value."""
    if name in FLAG_SETTINGS:
        fitting = fits(table.spellings[FLAG_SETTINGS[name]], [entry.value])
        return fitting and (name != "GPU_MEMORY_UTILIZATION" or bool(_SHARE.fullmatch(entry.value.strip())))
    given = {name: replace(entry, name=name)}
    return not (read_settings(Settings, given)[1] or read_settings(Supervision, given)[1])


def as_flag(entry: Entry, table: FlagTable, name: str | None = None) -> str | None:
    """The fix for a variable that stands for the flag `name`, or is named like one."""
    name = name or "--" + entry.name.upper().removeprefix("VLLM_").lower().replace("_", "-")
    value = entry.value.strip()
    if (flag := table.spellings.get(name)) is None:
        today = renamed_flag(name, clip(shown(entry.name, value)))
        return today and _ADD.format(today)
    value = renamed_value(name, value) or value
    if name in _NOT_BY_FLAG:
        return _NOT_BY_FLAG[name]
    if flag.arity == 0 and value.lower() in OFF:
        if name != flag.name or not flag.negations:
            return "Remove it."
        words = f"--no-{name[2:]}"
    elif flag.arity == 0:
        words = name
    elif fits(flag, [value]):
        words = f"{name} {shlex.quote(clip(shown(entry.name, value)))}"
    else:
        known = flag.choices or flag.names
        advice = for_value(name, value) or (suggest(value, known) if known else "")
        return f"Remove it. Its flag is {name}, which does not take this value. {advice}".strip()
    return _ADD.format(words)


def for_unread_variable(entry: Entry, table: FlagTable, *, guess: bool) -> str:
    """The fix for a `VLLM_*` variable that this vLLM does not read."""
    if (flag := flag_of_variable(entry.name)) and (fix := as_flag(entry, table, flag)):
        return f"vLLM has removed it. {fix}"
    if fix := for_removed_variable(entry.name, clip(shown(entry.name, entry.value))) or as_flag(entry, table):
        return fix
    if (
        guess
        and (name := near_typo(entry.name, table.variables))
        and suits_variable(name, entry.value, table)
    ):
        return f"Did you mean {name}?"
    return "Remove it, unless a mod or another image reads it."
