"""Load YAML within fixed limits, remembering each key's line and noticing repeated keys."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from sparkserve.base.findings import Refusal, refuse

MAX_DEPTH = 32
MAX_NODES = 20_000

_NO_BREAK_SPACE = re.compile(r"(?m)^ *(?:-|[\w-]+:)?\u00a0")
_FENCE = re.compile(r"(?m)^```\w*[ \t]*$")

KeyPath = tuple[str | int, ...]


_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+$")
_STAYS_TEXT = re.compile(r"[-+]?0[0-9_]|.*:|.{100}")
"""Octal, base 60, and more digits than any count has."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A safe YAML loader whose values suit JSON. `1e-5` is a number; dates, `010` and `12:30` stay text."""

    as_text = False
    """Leave numbers and switches as they are spelt."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind in ("binary", "set", "omap", "pairs"):
            raise yaml.MarkedYAMLError(problem=f"!!{kind} has no use here", problem_mark=node.start_mark)
        if kind in ("value", "merge") and isinstance(node, yaml.ScalarNode):
            return node.value  # a bare = or <<
        try:
            if not isinstance(node, yaml.ScalarNode) or kind not in ("int", "float", "bool", "timestamp"):
                return super().construct_object(node, deep)
            if self.as_text or kind == "timestamp" or _STAYS_TEXT.match(node.value):
                return node.value
            value = super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError):
            reason = f"this value is not a valid {kind}"
            raise yaml.MarkedYAMLError(problem=reason, problem_mark=node.start_mark) from None
        return node.value if kind == "float" and math.isinf(value) and _EXPONENT.match(node.value) else value


class Dumper(yaml.SafeDumper):
    """Writes what `load_yaml` reads back the same: text such as `1e5` gets quotes."""


for _side in (_Loader, Dumper):
    _side.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))


@dataclass(frozen=True)
class Duplicate:
    path: KeyPath
    first_line: int
    line: int


@dataclass(frozen=True)
class Document:
    label: str
    data: Any
    lines: Mapping[KeyPath, int]
    duplicates: tuple[Duplicate, ...] = ()
    blocks: frozenset[KeyPath] = frozenset()
    """The top-level keys whose text is a `|` block, which has the file's own lines."""
    spelt: Any = field(default=None, compare=False)
    """`data` again, with each number and switch as the text that was typed."""

    def where(self, *path: str | int) -> str:
        """The file and the line of the deepest part of `path` that exists."""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.label}, line {self.lines[path]}" if path else self.label

    def line_of(self, key: str, line: int) -> int | None:
        """The file's line for a line of this key's text, counted from 0. Only `|` keeps them apart."""
        first = self.lines.get((key,))
        return first + 1 + line if first and (key,) in self.blocks else first


def load_yaml(text: str, label: str) -> Document:
    text = _unpasted(text, label)
    try:
        _check_limits(text, label)
        loader = _Loader(text)
        root = loader.get_single_node()
        lines: dict[KeyPath, int] = {}
        duplicates: list[Duplicate] = []
        _index(root, (), lines, duplicates)
        data = None if root is None else loader.construct_document(root)
        loader.as_text = True
        spelt = None if root is None else loader.construct_document(root)
    except (yaml.YAMLError, ValueError) as problem:
        raise _syntax_error(problem, text, label) from None
    pairs = root.value if isinstance(root, yaml.MappingNode) else ()
    blocks = frozenset((key.value,) for key, value in pairs if getattr(value, "style", None) == "|")
    return Document(label, data, lines, tuple(duplicates), blocks, spelt)


def _unpasted(text: str, label: str) -> str:
    """Undo what pasting did to the text.

    A file copied from a web page may keep its Markdown fence, or have no-break spaces for spaces.
    """
    if found := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        message = f"{label}, line {line} has a no-break space, as a web page prints it"
        raise refuse("pasted-punctuation", message, "Replace each U+00A0 in the file with a plain space.")
    return _FENCE.sub("", text) if text.lstrip().startswith("```") else text


def _check_limits(text: str, label: str) -> None:
    """Count the nodes and the depth that aliases expand to, without expanding them."""
    anchors: dict[str, tuple[int, int]] = {}  # name -> (nodes, height)
    open_nodes: list[tuple[str | None, int]] = []  # (anchor, nodes counted before it)
    heights = [0]
    total = 0
    for event in yaml.parse(text, Loader=_Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            heights.append(0)
            total += 1
            if event.anchor:
                anchors[event.anchor] = (MAX_NODES + 1, 0)  # an alias inside it would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            height = heights.pop() + 1
            if anchor:
                anchors[anchor] = (total - before, height)
        elif isinstance(event, yaml.AliasEvent):
            nodes, height = anchors.get(event.anchor or "", (1, 0))  # the composer names an unknown alias
            total += nodes
        elif isinstance(event, yaml.ScalarEvent):
            nodes = 1 + len(event.value) // 100  # long text weighs more, so repeating it cannot fill memory
            total += nodes
            if event.anchor:
                anchors[event.anchor] = (nodes, 0)
        heights[-1] = max(heights[-1], height)
        if total > MAX_NODES or len(open_nodes) + height > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise refuse(
                "yaml-too-complex",
                f"{label} passes the limit of {MAX_NODES:,} values or {MAX_DEPTH} levels at line "
                f"{line}, counting what its aliases expand to",
                "Remove the nested aliases, or flatten the file.",
            )


def _index(node: yaml.Node | None, path: KeyPath, lines: dict[KeyPath, int], found: list[Duplicate]) -> None:
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            lines[(*path, position)] = item.start_mark.line + 1
            _index(item, (*path, position), lines, found)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # a key is a name, even `no` or `1.10`
            child, line = (*path, key.value), key.start_mark.line + 1
            if key.value in seen:
                found.append(Duplicate(child, seen[key.value], line))
            seen[key.value] = lines[child] = line
            _index(value, child, lines, found)


def _syntax_error(problem: Exception, text: str, label: str) -> Refusal:
    mark = getattr(problem, "problem_mark", None)
    reason = getattr(problem, "problem", None) or str(problem).splitlines()[0]
    where, source = label, ""
    if mark is not None:
        where = f"{label}, line {mark.line + 1}"
        source = "".join(text.split("\n")[mark.line : mark.line + 1])
    if "\t" in source:
        fix = "Indent with spaces; YAML forbids tabs."
    elif "{{" in source:
        fix = 'Put an expression in quotes: key: "{{ SETTING }}".'
    else:
        fix = "Check the indentation and the quotes on that line and the one before it."
    return refuse("bad-yaml", f"{where} is not valid YAML: {reason}", fix)
