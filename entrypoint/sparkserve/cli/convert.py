"""`sparkserve convert`: write an eugr or sparkrun recipe in our format."""

import argparse
from pathlib import Path

from sparkserve.base.findings import refuse
from sparkserve.base.paths import working_folder
from sparkserve.cli.output import print_findings, say
from sparkserve.plan.convert import convert
from sparkserve.recipes.catalogue import find_recipe, load_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="the foreign file")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def execute(args: argparse.Namespace) -> int:
    text, findings = convert(load_recipe(find_recipe(args.recipe, working_folder())))
    print_findings(findings)
    if args.output is None:
        print(text, end="", flush=True)
        return 0
    if args.output.exists() and not args.force:
        raise refuse("file-exists", f"{args.output} exists", "Choose another name, or pass --force.")
    args.output.write_text(text, encoding="utf-8")
    say(f"Wrote {args.output}. `sparkserve check {args.output}` checks its flags.")
    return 0
