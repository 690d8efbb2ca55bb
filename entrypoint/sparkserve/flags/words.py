"""Split command-line words into flags and their values, in every spelling that vLLM accepts."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from sparkserve.base.entries import REDACTED, clip, looks_secret, shown
from sparkserve.base.findings import Finding, error, warning
from sparkserve.engines.vllm import VLLM
from sparkserve.flags.advice import FORK_ONLY, for_removed_flag, near_typo
from sparkserve.flags.table import Flag, FlagTable
from sparkserve.flags.values import MAX_JSON_DEPTH, BadValue, convert, json_depth, size

SECRET_FLAGS = {"--api-key": "API_KEY", "--hf-token": "HF_TOKEN"}
MAX_WORDS = 1_000

_NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")
_LONG_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = "\u00a0\u200b\u202f\ufeff"


class FlagSource(Enum):
    """The kind of place that a planned flag came from."""

    DEFAULT = auto()
    RECIPE = auto()
    SETTING = auto()
    """The user's value of the setting that stands for this flag."""
    EXTRA_ARGS = auto()
    AFTER_DASHES = auto()
    KEY_CHECK = auto()
    """Added because the server has a key."""


@dataclass(frozen=True)
class Argument:
    """One flag with its values."""

    flag: Flag
    values: tuple[str, ...]
    origin: str
    """Where it came from, for people to read. Logic goes by `source`."""
    on: bool = True
    """False for a switch in its negative spelling."""
    dotted: bool = False
    """Given key by key, as `--flag.key value`; the value is the JSON that those keys make."""
    source: FlagSource | None = field(default=None, compare=False)
    """None until it joins a plan's flags."""

    @property
    def name(self) -> str:
        return self.flag.name

    def words(self) -> list[str]:
        """The full long spelling, in the engine's own words."""
        name = self.flag.written or self.name
        if not self.on:
            return [f"--no-{name[2:]}"]
        if len(self.values) == 1 and re.match(r"-(?!\d+$)", self.values[0]):
            return [f"{name}={self.values[0]}"]  # on its own, this value would be read as a flag
        return [name, *self.values]

    def __str__(self) -> str:
        return (
            f"{self.name} {REDACTED}"
            if self.name in SECRET_FLAGS
            else clip(shown("", " ".join(self.words())), 400)
        )


def fits(flag: Flag, values: Sequence[str]) -> bool:
    """Whether the flag takes these values."""
    if not values or flag.arity == 0:
        return not values and flag.arity in (0, "?", "*")
    try:
        convert(flag, values[0])
    except BadValue:
        return False
    return not flag.names or values[0].lower() in map(str.lower, flag.names)


def unknown_flag(name: str, origin: str, table: FlagTable, values: Sequence[str] | None = None) -> Finding:
    """Report a flag that the table lacks. With its `values`, only a flag that takes them is guessed."""
    of_vllm = table.engine is VLLM
    known = of_vllm and for_removed_flag(name, clip(" ".join(values or ()), 400))
    if (
        table.exact
        and not known
        and name.startswith("--")
        and (starts := [word for word in table.spellings if word.startswith(name)])
    ):
        message = f"{clip(name)} is the start of several flags ({origin})"
        return error("ambiguous-flag", message, f"Write one in full: {', '.join(sorted(starts)[:8])}.")
    guess = near_typo(name if name.startswith("--") else f"-{name}", table.spellings)
    fitting = guess and (values is None or fits(table.spellings[guess], values))
    fix = known or (f"Did you mean {guess}?" if fitting else "Remove it.")
    if table.exact:
        message = f"{table.release} has no flag {clip(name)} ({origin})"
        return error("unknown-flag", message, FORK_ONLY.get(name, fix) if of_vllm else fix)
    message = f"{clip(name)} is unknown to {table.release}, and is passed on unchecked ({origin})"
    return warning("unknown-flag", message, f"Nothing, if this image or a mod adds it. Otherwise: {fix}")


def matches(name: str, table: FlagTable) -> list[str]:
    """The table's spellings that `name` could stand for."""
    if name.startswith("--"):
        name = name.replace("_", "-")
    return [name] if name in table.spellings else [word for word in table.spellings if word.startswith(name)]


def pasted_punctuation(words: Sequence[str], origin: str) -> Finding | None:
    """Find the long dashes and curly quotes that forums and word processors put in a command."""
    for word in filter(None, words):
        name = word.partition("=")[0] if word[0] in "-" + _LONG_DASHES and " " not in word else ""
        value = word.partition("=")[2] if name else word
        if any(dash in name for dash in _LONG_DASHES):
            plain = "--" + re.sub(f"[{_LONG_DASHES}]", "-", name).lstrip("-")
            message = f"{clip(name)} has a long dash, as a forum prints it ({origin})"
            return error("pasted-punctuation", message, f"Type plain hyphens: {clip(plain)}")
        if any(mark in name for mark in _INVISIBLE):
            message = f"{clip(re.split(f'[{_INVISIBLE}]', name)[0])} has an invisible character ({origin})"
            return error("pasted-punctuation", message, "Type the flag and the spaces around it again.")
        if re.match(rf"(\s*[{{\[])*\s*[{_CURLY_QUOTES}]", value):
            message = f"a value starts with a curly quote, as a forum prints it ({origin})"
            return error("pasted-punctuation", message, "Type each curly quote again as a straight ' or \".")
    return None


def split_words(words: Sequence[str], origin: str, table: FlagTable) -> tuple[list[Argument], list[Finding]]:
    """Split words into flags with their values.

    Check spelling and arity. Repeats are kept, and values are not yet converted.
    """
    if len(words) > MAX_WORDS:
        return [], [error("too-many-arguments", f"{origin} has over {MAX_WORDS:,} words", "Shorten it.")]
    if pasted := pasted_punctuation(words, origin):
        return [], [pasted]
    arguments: list[Argument] = []
    findings: list[Finding] = []
    for head, values in _group(list(_expand_levels(words)), table):
        if head is None:
            findings.append(_stray(values, origin))
            continue
        argument, problems = _read(head, values, origin, table)
        findings += problems
        if argument is not None:
            arguments.append(argument)
    return arguments, findings


def _expand_levels(words: Sequence[str]) -> Iterator[str]:
    """Write `-O3`, `-O=3` and `-O 3` as the long flag."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == "-O" and following in ("0", "1", "2", "3"):
            yield "--optimization-level"
        elif word.startswith("-O") and word != "-O":
            yield from ("--optimization-level", word[2:].removeprefix("="))
        else:
            yield word


def _is_flag(word: str, table: FlagTable) -> bool:
    if len(word) < 2 or word[0] != "-" or _NEGATIVE_NUMBER.fullmatch(word):
        return False
    return " " not in word or bool(matches(re.split("[=.]", word)[0], table)) or word[:2] in table.spellings


def _group(words: list[str], table: FlagTable) -> list[tuple[str | None, list[str]]]:
    """Each flag with the plain words that follow it. Words ahead of the first flag go under None."""
    groups: list[tuple[str | None, list[str]]] = []
    awaits_value = False  # a dotted key takes the next word, whatever that looks like
    for word in words:
        if not awaits_value and _is_flag(word, table):
            groups.append((word, []))
            awaits_value = "." in word and "=" not in word
            continue
        if not groups:
            groups.append((None, []))
        groups[-1][1].append(word)
        awaits_value = False
    return groups


def _read(head: str, rest: list[str], origin: str, table: FlagTable) -> tuple[Argument | None, list[Finding]]:
    written, equals, attached = head.partition("=")
    name, *keys = written.split(".")
    candidates = matches(name, table)
    if name not in table.spellings and name[1:2] != "-" and name[:2] in table.spellings and not candidates:
        # A one-letter flag may touch its value: `-n2`, `-qfp8`.
        candidates, equals, attached, keys = [name[:2]], "=", head[2:], []
    values = [attached, *rest] if equals else rest
    findings: list[Finding] = []
    if len(candidates) == 1:
        flag = table.spellings[candidates[0]]
    else:
        name = name.replace("_", "-")
        findings.append(unknown_flag(name, origin, table, None if keys else values))
        if table.exact and (candidates or looks_secret(name.lstrip("-").replace("-", "_"), " ".join(values))):
            return None, findings
        flag, candidates = Flag(name, "*", type="unknown"), []

    limit = (
        1
        if (equals or keys) and flag.arity != 0
        else {"?": 1, "+": len(values), "*": len(values)}.get(str(flag.arity), flag.arity)
    )
    taken, extra = values[: int(limit)], values[int(limit) :]
    if flag.arity == 0 and (values or keys):
        return None, [_switch_with_value(flag, origin)]
    if not taken and (keys or flag.arity not in (0, "?", "*")):
        return None, [
            error("missing-value", f"{flag.name} needs a value ({origin})", f"Write {flag.name} VALUE.")
        ]
    if keys and len(keys) + json_depth(taken[0]) > MAX_JSON_DEPTH:
        return None, [
            error("bad-json", f"{flag.name} has over {MAX_JSON_DEPTH} levels ({origin})", "Flatten it.")
        ]
    if extra:
        findings.append(_stray([REDACTED] if flag.name in SECRET_FLAGS else extra, origin, flag))
    argument = Argument(flag, tuple(taken), origin, on=not set(candidates) & set(flag.negations))
    if keys:
        argument = replace(argument, values=(json.dumps(_nest(keys, taken[0])),), dotted=True)
    return argument, findings


def _nest(keys: list[str], text: str) -> dict[str, Any]:
    value: Any
    if keys[-1].endswith("+"):
        keys, value = [*keys[:-1], keys[-1][:-1]], text.split(",")
    else:
        value = _scalar(text)
    for key in reversed(keys):
        value = {key: value}
    return dict(value)


def _scalar(text: str) -> Any:
    """JSON if it is, else a size if it is, else text."""
    try:
        return json.loads(text)
    except ValueError:
        try:
            return size(text)
        except (ValueError, OverflowError):
            return text


def _switch_with_value(flag: Flag, origin: str) -> Finding:
    off = f", or --no-{flag.name[2:]} to turn it off" if flag.negations else ""
    return error("bad-value", f"{flag.name} takes no value ({origin})", f"Write {flag.name} alone{off}.")


def _stray(words: list[str], origin: str, after: Flag | None = None) -> Finding:
    place = f"follows the value of {after.name}" if after else "is not a flag"
    return error(
        "stray-argument",
        f"{clip(' '.join(words))!r} {place} ({origin})",
        "Remove it, or put a value that holds spaces in quotes. No shell reads these words.",
    )
