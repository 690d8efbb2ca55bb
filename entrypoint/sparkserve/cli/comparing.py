"""What `bench` and `eval` share: their `compare` form, and how they end."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from sparkserve.base.findings import Finding, has_errors
from sparkserve.cli.output import print_findings, print_json

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Comparison = TypeVar("_Comparison", bound="DataclassInstance")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command's own options, or `compare A B`. `compare` in the result says which."""
    words = list(dropwhile("--json".__eq__, argv))
    if words[:1] != ["compare"]:
        return parser.parse_args(argv, argparse.Namespace(compare=False))
    parser = argparse.ArgumentParser(
        prog=f"{parser.prog} compare",
        description="show how two saved results differ, and whether that exceeds the noise",
    )
    parser.add_argument("a", type=Path, metavar="A.json", help="saved results")
    parser.add_argument("b", type=Path, metavar="B.json", help="the results to judge against A")
    parser.add_argument("--json", action="store_true", help="print JSON, not Markdown tables")
    return parser.parse_args(words[1:], argparse.Namespace(compare=True, json=len(words) < len(argv)))


def show_comparison(comparison: _Comparison, markdown: Callable[[_Comparison], str], *, as_json: bool) -> int:
    if as_json:
        print_json(asdict(comparison))
    else:
        print(markdown(comparison))
    return 0


def conclude(findings: Sequence[Finding]) -> int:
    """Print a measurement's findings, and return its exit status."""
    print_findings(findings)
    if any(finding.code == "interrupted" for finding in findings):
        return 130
    return int(has_errors(findings))
