"""What a name that nothing reads was meant to be. A guess is made only where the value fits it."""

import re
import shlex
from collections.abc import Collection
from dataclasses import replace

from sparkserve.base.entries import Entry, clip, shown
from sparkserve.base.findings import nearest
from sparkserve.flags.advice import flag_of_variable, for_removed_variable, for_value, near_typo, suggest
from sparkserve.flags.table import FlagTable
from sparkserve.flags.words import fits
from sparkserve.settings.general import FLAG_SETTINGS, Settings, read_settings
from sparkserve.settings.supervision import Supervision

ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

_NOT_BY_FLAG = {
    "--host": "Use BIND_ADDRESS.",
    "--model": "Use RECIPE or MODEL_PATH.",
    **dict.fromkeys(
        ("--master-addr", "--nnodes", "--node-rank", "--headless"), "List the nodes in CLUSTER_NODES."
    ),
}


def suits_variable(name: str, value: str, table: FlagTable) -> bool:
    """False where vLLM would stop on this value of its variable."""
    return name not in table.integer_variables or bool(re.fullmatch(r"\s*[-+]?\d+(_\d+)*\s*", value))


def meant_setting(entry: Entry, settings: Collection[str], table: FlagTable, cutoff: float) -> str | None:
    guess = nearest(entry.name.upper(), settings, cutoff)
    if guess is None:
        return None
    if guess in FLAG_SETTINGS:
        return guess if fits(table.spellings[FLAG_SETTINGS[guess]], [entry.value]) else None
    given = {guess: replace(entry, name=guess)}
    return None if read_settings(Settings, given)[1] or read_settings(Supervision, given)[1] else guess


def as_flag(entry: Entry, table: FlagTable, name: str | None = None) -> str | None:
    """The fix for a variable that stands for the flag `name`, or is named like one."""
    name = name or "--" + entry.name.upper().removeprefix("VLLM_").lower().replace("_", "-")
    if (flag := table.spellings.get(name)) is None:
        return None
    value = entry.value.strip()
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
    return f"In its place, add `{words}` to EXTRA_VLLM_ARGS, or to the recipe's args if they have that flag."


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
