"""`sparkserve list`: the catalogue."""

import argparse

from sparkserve.base.paths import working_folder
from sparkserve.cli.output import print_findings, print_json, print_table
from sparkserve.recipes.listing import COLUMNS, summaries


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the catalogue as JSON")


def execute(args: argparse.Namespace) -> int:
    found, findings = summaries(working_folder())
    if args.json:
        print_json([summary.as_json() for summary in found])
    else:
        print_table(COLUMNS, [summary.cells() for summary in found])
    print_findings(findings)
    return 0
