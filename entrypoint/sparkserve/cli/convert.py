"""`sparkserve convert`: write a pasted command, or an eugr or sparkrun recipe, in our format."""

import argparse
import sys
from pathlib import Path

from sparkserve.base.files import MAX_BYTES, decoded, read_text
from sparkserve.base.findings import Finding, refuse
from sparkserve.base.paths import working_folder
from sparkserve.cli.output import print_findings, say
from sparkserve.plan.convert import convert, convert_text, holds_recipe
from sparkserve.recipes.catalogue import find_recipe, load_recipe
from sparkserve.recipes.foreign.pasted import is_command


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe",
        metavar="RECIPE",
        help="a file with a recipe or a `vllm serve` or `docker run` command; - reads what you paste",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def execute(args: argparse.Namespace) -> int:
    if args.output and args.output.exists() and not args.force:
        raise refuse("file-exists", f"{args.output} exists", "Choose another name, or pass --force.")
    text, findings = _converted(args.recipe)
    print_findings(findings)
    if args.output is None:
        print(text, end="", flush=True)
        return 0
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text, encoding="utf-8")
    say(f"Wrote {args.output}. `sparkserve check {args.output}` checks its flags.")
    return 0


def _converted(reference: str) -> tuple[str, list[Finding]]:
    if reference == "-":
        if sys.stdin.isatty():
            say("Paste the text, then press Enter and Ctrl-D.")
        label = "the pasted text"
        return convert_text(decoded(sys.stdin.buffer.read(MAX_BYTES + 1), label), label)
    if is_command(reference):
        return convert_text(reference, "the command")
    path = find_recipe(reference, working_folder())
    if not path.is_file():  # a pipe can be read only once
        return convert_text(read_text(path), str(path))
    if path.suffix in (".yaml", ".yml") or holds_recipe(text := read_text(path)):
        return convert(load_recipe(path))
    return convert_text(text, str(path))
