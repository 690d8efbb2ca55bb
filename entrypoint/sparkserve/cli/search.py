"""`sparkserve search`: find a recipe in the catalogue and the sources."""

import argparse
from dataclasses import asdict

from sparkserve.base.entries import clip
from sparkserve.base.paths import working_folder
from sparkserve.cli.output import print_json, print_table, printable, say
from sparkserve.recipes.search import Match, search
from sparkserve.recipes.sources.store import how_to_add, source_names


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="of a name, a model or a description; @SOURCE lists one source",
    )
    parser.add_argument("--json", action="store_true", help="print the matches as JSON")


def execute(args: argparse.Namespace) -> int:
    matches = search(args.words, working_folder())
    if args.json:
        print_json(list(map(asdict, matches)))
    elif matches:
        print_table(("Recipe", "Model", "Nodes", "Description"), list(map(_cells, matches)))
    if not matches:
        more = (
            "`sparkserve source update` fetches the newest"
            if source_names()
            else f"{how_to_add('official')} adds more"
        )
        say(f"No recipe matches. {more}.")
    return 0 if matches else 1


def _cells(match: Match) -> list[str]:
    about = f"cannot run: {match.problem}" if match.problem else match.description or ""
    return [
        printable(text)
        for text in (match.name, clip(match.model or "-", 70), str(match.nodes or "-"), clip(about, 90))
    ]
