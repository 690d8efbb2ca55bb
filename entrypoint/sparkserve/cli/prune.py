"""`sparkserve prune`: remove what no recipe needs any more."""

import argparse

from sparkserve.cli.disk import configure_removal, remove_chosen, survey_with
from sparkserve.cli.options import parse_seconds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--older-than",
        type=parse_seconds,
        metavar="TIME",
        help="also remove what belongs to recipes that have not run for this long, such as 30d",
    )
    configure_removal(parser)


def execute(args: argparse.Namespace) -> int:
    return remove_chosen(
        args, lambda: survey_with(args.config), lambda survey: survey.unneeded(args.older_than)
    )
