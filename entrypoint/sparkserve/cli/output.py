"""Results go to standard output; progress and messages go to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence

from sparkserve.base.console import say as say
from sparkserve.base.entries import shown_finding
from sparkserve.base.findings import Finding, capped

_MOST_SHOWN = 200
"""A plan has a lower limit of its own."""


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def print_findings(findings: Iterable[Finding]) -> None:
    """Print findings with the errors last, where the eye lands."""
    for finding in sorted(capped(findings, _MOST_SHOWN), key=lambda finding: finding.level == "error"):
        say(str(shown_finding(finding)))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def printable(text: str) -> str:
    """Somebody else's text on one line, without the characters that would steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text).strip()


def is_interactive() -> bool:
    """Tell whether there is somebody to ask."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def agrees(question: str, *, default: bool = False) -> bool:
    """Ask a question. Enter alone gives the default, and the end of the input is a no."""
    print(f"{question} {'[Y/n]' if default else '[y/N]'} ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    return answer.strip().lower() in ("y", "yes") or (default and answer.isspace())
