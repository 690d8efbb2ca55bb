"""`sparkserve set`: keep values for one recipe alone."""

import argparse
from dataclasses import replace

from sparkserve.base.entries import Entry, Source, shown
from sparkserve.base.findings import Finding, Refusal, has_errors, nearest, refuse
from sparkserve.cli.options import add_config_option, parse_entry, request_from
from sparkserve.cli.output import print_findings, say
from sparkserve.models.checks import with_model_checks
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.recipes.kept import keep_values, read_kept

# With one of these, the value would be kept and change nothing.
WITHOUT_EFFECT = ("misspelt-setting", "unused-setting")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a name or a path")
    parser.add_argument(
        "values",
        nargs="*",
        type=parse_entry,
        metavar="NAME=VALUE",
        help="a setting or an engine variable; NAME alone takes the shell's value",
    )
    parser.add_argument("--unset", nargs="+", default=[], metavar="NAME", help="forget these values")
    parser.add_argument("--force", action="store_true", help="keep the values, whatever the checks say")
    add_config_option(parser)
    parser.set_defaults(overrides=[], usage_error=parser.error)


def execute(args: argparse.Namespace) -> int:
    if not (args.values or args.unset):
        args.usage_error(
            f"give NAME=VALUE or --unset NAME. `sparkserve show {args.recipe}` lists the settings"
        )
    request = replace(request_from(args, args.recipe), assume_nodes=True)
    if request.loaded is None:
        raise Refusal(*request.findings)
    kept = read_kept(request.name, request.folder)[0]
    names = [entry.name for entry in kept]
    for name in args.unset:
        if name not in names and not args.force:
            guess = nearest(name, names)
            fix = f"Did you mean {guess}?" if guess else f"`sparkserve show {args.recipe}` says who sets it."
            raise refuse("not-kept", f"no {name} is kept for {request.name}", fix)
    given = [Entry(entry.name, entry.value, "given to `set`", Source.OVERRIDE) for entry in args.values]
    remaining = [entry for entry in request.entries if not (entry in kept and entry.name in args.unset)]
    findings = _caused(replace(request, entries=remaining), given)
    refused = not args.force and (has_errors(findings) or any(f.code in WITHOUT_EFFECT for f in findings))
    print_findings(findings)
    if refused:
        say("Nothing was kept. --force keeps the values all the same.")
        return 1
    values = dict.fromkeys(args.unset) | {entry.name: entry.value for entry in given}
    path = keep_values(request.name, values, request.folder)
    for name, value in values.items():
        say(
            f"{name} is no longer kept."
            if value is None
            else f"{name}={shown(name, value)} is kept in {path}."
        )
    say(f"It takes effect at the next `sparkserve run {args.recipe}`.")
    return 0


def _caused(request: Request, given: list[Entry]) -> list[Finding]:
    """The findings that these entries add. One that is there without them is not theirs to answer for."""
    before = with_model_checks(make_plan(request)).findings
    after = with_model_checks(make_plan(replace(request, entries=[*request.entries, *given]))).findings
    return [finding for finding in after if finding not in before]
