"""Split a command into statements and words as bash would, and refuse whatever only a shell can do."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sparkserve.base.entries import clip
from sparkserve.base.findings import Refusal, refuse

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
MOD_INSTEAD = "Leave one `vllm serve` call. Put set-up work in a run.sh mod, and variables under `env`."

_VARIABLE = r"\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)(?::?-(?P<default>[^{}$`\"']*))?\}"
_TOKEN = re.compile(
    rf"""(?P<continued>\\[ \t]*(?:\n(?:[ \t]*\n)*|\Z))
    | (?P<blank>[ \t]+|(?<!\S)2>&1(?!\S)|`[ \t]*\#[^`\n]*`)
    | (?P<end>\n|;|&&)
    | (?P<comment>(?:\\[ \t]+|(?<![^\s;]))\#[^\n]*)
    | '(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\.)*+)"
    | \\(?P<escaped>.)
    | {_VARIABLE}
    | (?P<plain>[^ \t\n;&|<>()`$'"\\]+|\$(?=\s|\Z))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_QUOTED = re.compile(
    rf"""\\(?P<escaped>[$`"\\\n]) | {_VARIABLE} | (?P<plain>[^$`\\]+|\\|\$(?![\w({{@*#?!$]))""",
    re.VERBOSE | re.ASCII,
)
_CONSTRUCTS = {
    "$((": "arithmetic",
    "$(": "a command substitution",
    "`": "a command substitution",
    "$": "a parameter expansion",
    "||": "a condition",
    "|": "a pipe",
    "&>": "a redirection",
    "&": "a background job",
    "<": "a redirection",
    ">": "a redirection",
    "(": "a subshell or an array",
    ")": "a subshell or an array",
}

Expand = Callable[[str, str | None, int], str]
"""From a variable's name, its default and its line to its value."""


@dataclass(frozen=True)
class Word:
    text: str
    line: int
    """Counted from 0 within the command."""


@dataclass
class Statement:
    words: list[Word] = field(default_factory=list)
    comment: int | None = None
    """The line of the comment that ends it or stands in front of it."""
    loose_backslashes: list[int] = field(default_factory=list)
    """The lines on which blanks follow the final backslash."""


def statements(text: str, expand: Expand, where: Callable[[int], str]) -> Iterator[Statement]:
    """Split shell text into statements.

    Lazy, so that `expand` can know the assignments of earlier statements. Comments come without words.
    """
    statement, position, line = Statement(), 0, 0
    word: Word | None = None

    def add(part: str) -> None:
        nonlocal word
        word = Word(part, line) if word is None else Word(word.text + part, word.line)

    def close() -> None:
        nonlocal word
        if word is not None:
            statement.words.append(word)
        word = None

    while position < len(text):
        if (token := _TOKEN.match(text, position)) is None:
            raise _needs_shell(text[position:], where(line))
        if name := token["bare"] or token["braced"]:
            value = expand(name, token["default"], line)
            assigning = word is not None and ASSIGNMENT.fullmatch(word.text)
            for number, part in enumerate([value] if assigning else re.split(r"[ \t\n]+", value)):
                if number:
                    close()
                if part:
                    add(part)
        elif token.lastgroup == "double":
            add(_in_double_quotes(token["double"], expand, line, where))
        elif token.lastgroup in ("single", "escaped", "plain"):
            add(token[token.lastgroup])
        elif token.lastgroup == "continued":
            if token[0][1:2] in (" ", "\t"):
                statement.loose_backslashes.append(line)
                close()
        else:
            close()
            if token.lastgroup == "comment":
                statement.comment = line
            elif token.lastgroup == "end":
                yield statement
                statement = Statement()
        position, line = token.end(), line + token[0].count("\n")
    close()
    yield statement


def _in_double_quotes(text: str, expand: Expand, line: int, where: Callable[[int], str]) -> str:
    parts, position = [], 0
    while position < len(text):
        if (token := _QUOTED.match(text, position)) is None:
            raise _needs_shell(text[position:], where(line))
        if name := token["bare"] or token["braced"]:
            parts.append(expand(name, token["default"], line))
        elif token["escaped"] != "\n":
            parts.append(token["escaped"] or token["plain"])
        position = token.end()
    return "".join(parts)


def _needs_shell(rest: str, where: str) -> Refusal:
    if rest[0] in "'\"":
        return refuse("bad-quoting", f"a quote in the command is never closed ({where})", "Close it.")
    kind = next(kind for start, kind in _CONSTRUCTS.items() if rest.startswith(start))
    excerpt = clip(" ".join(rest.partition("\n")[0].split()[:2]), 40)
    return refuse("needs-shell", f"the command needs a shell for {kind}: {excerpt} ({where})", MOD_INSTEAD)
