"""The flag table: what one engine's `serve` command accepts.

`vllm.json` is the locked version's. `sglang.json` stands in until a recipe's own image has been read.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from sparkserve.base.files import read_text
from sparkserve.engines.kind import EngineKind
from sparkserve.engines.known import ENGINES
from sparkserve.engines.vllm import VLLM

TABLE_FILE = Path(__file__).with_name("vllm.json")
SGLANG_TABLE_FILE = Path(__file__).with_name("sglang.json")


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
    written: str = ""
    """The engine's own name, where `name` is that of the same flag in vLLM."""


@dataclass(frozen=True)
class FlagTable:
    vllm: str
    """The engine's version."""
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
    engine: EngineKind = VLLM

    @property
    def release(self) -> str:
        return f"{self.engine.title} {self.vllm}"

    @classmethod
    def parse(cls, text: str) -> "FlagTable":
        data = json.loads(text)
        engine = ENGINES[data.get("engine", VLLM.name)]
        flags = [_with_vllms_name(Flag(**flag), engine) for flag in data["flags"]]
        spellings = {word: flag for flag in flags for word in (flag.name, *flag.aliases, *flag.negations)}
        variables, integers = frozenset(data["variables"]), frozenset(data.get("integer_variables", ()))
        choices, removed = dict(data.get("variable_choices", ())), data["removed_variables"]
        return cls(
            data["vllm"],
            spellings,
            variables,
            removed,
            integer_variables=integers,
            variable_choices=choices,
            engine=engine,
        )


def _with_vllms_name(flag: Flag, engine: EngineKind) -> Flag:
    """Name another engine's flag as vLLM does, so that settings and checks find it. Both names are read."""
    for name, own in engine.flag_names.items():
        if own in (flag.name, *flag.aliases):
            return replace(flag, name=name, aliases=(flag.name, *flag.aliases), written=own)
    return flag


@cache
def locked_table() -> FlagTable:
    return FlagTable.parse(TABLE_FILE.read_text(encoding="utf-8"))


@cache
def shipped_table(engine: str) -> FlagTable:
    """The table that is known of an engine before a recipe's image has been read."""
    if engine == VLLM.name:
        return locked_table()
    return replace(FlagTable.parse(SGLANG_TABLE_FILE.read_text(encoding="utf-8")), exact=False, locked=False)


def pinned_vllm(lock: Path) -> set[str]:
    """The versions of vLLM that a lock pins, without local suffixes. `lock check` judges the rest of it."""
    return set(re.findall(r"(?im)^ *vllm(?:\[[^]\n]*\])? *===? *([\w.!]+)", read_text(lock, limit=2**23)))
