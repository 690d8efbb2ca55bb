"""`sparkserve new`: write the recipe that `run MODEL` would use, as a file to edit."""

import argparse
from dataclasses import replace
from pathlib import Path

from sparkserve.base.entries import clip
from sparkserve.base.files import write_atomically
from sparkserve.base.findings import Refusal, has_errors, refuse
from sparkserve.cli.options import add_settings_options
from sparkserve.cli.output import print_findings, say
from sparkserve.cli.probing import check_writable, whole_number
from sparkserve.models.checks import check_against
from sparkserve.models.lookup import as_recipe, choose, find_model, settings_of
from sparkserve.models.recipe import recipe_text
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request, host_environment, read_request
from sparkserve.recipes.model_names import named_model

# The file is written in spite of these, since an edit is how they are answered.
_FOR_THE_EDITOR = ("needs-remote-code", "quantization-undetected")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="ORG/NAME, its page's address, or a folder")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--cpu", action="store_true", help="write it for the CPU engine")
    where.add_argument(
        "--nodes",
        type=whole_number(1, 64),
        metavar="N",
        help="default: the fewest of 1, 2 and 4 that hold it",
    )
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    if (named := named_model(args.model)) is None:
        message = f"{clip(args.model)!r} is neither a repository's name nor a model's folder"
        raise refuse("bad-repository", message, "Write ORG/NAME, the address of its page, or ./FOLDER.")
    if args.output:
        check_writable(args.output)
        if args.output.exists() and not args.force:
            raise refuse("file-exists", f"{args.output} exists", "Choose another name, or pass --force.")
    request = read_request(args.model, host_environment(), env_file=args.config, overrides=args.overrides)
    model = find_model(named, settings_of(request).host_env, "hub")
    lines = choose(model, request.name, cpu=args.cpu, nodes=[args.nodes] if args.nodes else [1, 2, 4])

    # The file is judged alone: settings in force here may not be where it is run.
    alone = Request(request.name, as_recipe(lines, model, request.name), (), host_environment())
    plan = make_plan(replace(alone, assume_nodes=True))
    findings = [*plan.findings, *(check_against(plan.accepted(), model) if plan.ok else ())]
    findings = [replace(each, level="warning") if each.code in _FOR_THE_EDITOR else each for each in findings]
    if has_errors(findings):
        raise Refusal(*findings)
    print_findings(findings)
    text = recipe_text(lines)
    if args.output is None:
        print(text, end="", flush=True)
    else:
        write_atomically(args.output, text)
        say(f"Wrote {args.output}. `sparkserve run {args.output}` serves it.")
    return 0
