"""Turn the words of a foreign command, or the defaults of a recipe that has none, into our `args`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparkserve.base.findings import Finding, warning
from sparkserve.flags.layer import combined
from sparkserve.flags.table import FlagTable
from sparkserve.flags.words import Argument, split_words
from sparkserve.recipes.foreign.braces import as_word
from sparkserve.recipes.foreign.shell import Word

PARALLEL = {
    "tensor_parallel": "--tensor-parallel-size",
    "pipeline_parallel": "--pipeline-parallel-size",
    "data_parallel": "--data-parallel-size",
}


@dataclass
class Flags:
    model: Word | None = None
    arguments: dict[str, Argument] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add(self, argument: Argument, line: int) -> None:
        """Add a flag. As in vLLM, the last of two wins."""
        earlier = self.arguments.get(argument.name)
        if earlier and (both := combined(earlier, argument)):
            argument = both
        elif earlier:
            message = (
                f"{argument.name} is given twice, as {earlier} ({earlier.origin}) "
                f"and as {argument} ({argument.origin})"
            )
            used = earlier if earlier.dotted else argument
            fix = f"Keep one. As under its own launcher, {used} is used."
            self.findings.append(warning("duplicate-flag", message, fix))
            if earlier.dotted:
                return  # vLLM puts dotted keys last
        self.arguments[argument.name], self.lines[argument.name] = argument, line

    def value(self, name: str) -> str | None:
        return next(iter(self.arguments[name].values), None) if name in self.arguments else None


def from_command(
    words: Sequence[Word], model: str | None, table: FlagTable, where: Callable[[int], str]
) -> Flags:
    """Read the model and the flags from the words of a command.

    `model` is the file's own key. Values and unknown flags are checked later, with everybody else's.
    """
    flags, words = Flags(), list(words)
    for position, word in enumerate(words):
        before = table.spellings.get(words[position - 1].text.replace("_", "-")) if position else None
        if (position == 0 and not word.text.startswith("-")) or (
            word.text == model and not (before and before.arity)
        ):
            flags.model = words.pop(position)
            break
    for chunk in _by_line(words):
        arguments, findings = split_words([word.text for word in chunk], where(chunk[0].line), table)
        flags.findings += [finding for finding in findings if finding.code != "unknown-flag"]
        for argument in arguments:
            if argument.name == "--model" and flags.model is None:
                flags.model = Word(argument.values[0], chunk[0].line)
            else:
                flags.add(argument, chunk[0].line)
    return flags


def _by_line(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Split where a line starts with a flag, so that each flag knows its line."""
    chunk: list[Word] = []
    for word in words:
        if chunk and word.line != chunk[-1].line and re.match(r"--?[A-Za-z]", word.text):
            yield chunk
            chunk = []
        chunk.append(word)
    if chunk:
        yield chunk


def from_defaults(defaults: Mapping[str, Any], table: FlagTable, where: Callable[[str], str]) -> Flags:
    """Read flags from `defaults`.

    sparkrun's recipes without a command: each default that names a flag is one.
    """
    flags = Flags()
    for key, value in defaults.items():
        name = PARALLEL.get(key, "--" + key.replace("_", "-"))
        if value is None:
            continue
        if (flag := table.spellings.get(name)) is None:
            message = f"the default {key} names no flag of {table.release}, and is left out ({where(key)})"
            flags.findings.append(warning("unknown-key", message, "Remove it, or write a `command`."))
        elif flag.arity == 0 and (switch := _SWITCHES.get(str(value).lower())) is not None:
            on = switch != (name in flag.negations)
            if on or flag.negations:
                flags.add(Argument(flag, (), where(key), on), 0)
        else:
            several = isinstance(value, list) and flag.arity in ("+", "*")
            flags.add(Argument(flag, tuple(map(as_word, value if several else [value])), where(key)), 0)
    return flags


_SWITCHES = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)
