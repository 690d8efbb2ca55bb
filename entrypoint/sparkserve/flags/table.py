"""The flag table: what one vLLM's `serve` command accepts. `vllm.json` is the locked version's."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from sparkserve.base.files import read_text

TABLE_FILE = Path(__file__).with_name("vllm.json")


@dataclass(frozen=True)
class Flag:
    name: str
    arity: int | str
    """As argparse's `nargs`: a count, `?`, `+` or `*`."""
    aliases: Sequence[str] = ()
    negations: Sequence[str] = ()
    type: str = "text"
    nullable: bool = False
    """`None` and the empty string mean unset."""
    repeats: bool = False
    choices: Sequence[str] = ()
    """The values that the parser accepts."""
    names: Sequence[str] = ()
    """The values that the engine knows, where the parser accepts any. Plugins add to them."""
    keys: Sequence[str] = ()
    """The JSON keys that the parser accepts."""
    later_keys: Sequence[str] = ()
    """The JSON keys that the engine knows, where the parser accepts any."""
    key_values: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """By JSON key: a type such as `int` or `list`, the names that it takes, or the same for its own keys."""


@dataclass(frozen=True)
class FlagTable:
    vllm: str
    spellings: Mapping[str, Flag]
    variables: frozenset[str]
    removed_variables: Mapping[str, str]
    exact: bool = True
    """False when it stands in for another vLLM's table, so that what it does not know only warns."""
    locked: bool = True
    """False when it was read from another image, of which our list of pitfalls says nothing."""
    integer_variables: frozenset[str] = frozenset()
    """The variables in which anything but a whole number stops vLLM."""
    variable_choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The variables that take only these names."""

    @classmethod
    def parse(cls, text: str) -> "FlagTable":
        data = json.loads(text)
        flags = [Flag(**flag) for flag in data["flags"]]
        spellings = {word: flag for flag in flags for word in (flag.name, *flag.aliases, *flag.negations)}
        variables, integers = frozenset(data["variables"]), frozenset(data.get("integer_variables", ()))
        choices, removed = dict(data.get("variable_choices", ())), data["removed_variables"]
        return cls(
            data["vllm"], spellings, variables, removed, integer_variables=integers, variable_choices=choices
        )


@cache
def locked_table() -> FlagTable:
    return FlagTable.parse(TABLE_FILE.read_text(encoding="utf-8"))


def pinned_vllm(lock: Path) -> set[str]:
    """The versions of vLLM that a lock pins, without local suffixes. `lock check` judges the rest of it."""
    return set(re.findall(r"(?im)^ *vllm(?:\[[^]\n]*\])? *===? *([\w.!]+)", read_text(lock, limit=2**23)))
