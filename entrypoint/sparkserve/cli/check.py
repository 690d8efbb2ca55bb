"""`sparkserve check`: validate recipes, with the settings in force, and start nothing."""

import argparse
from dataclasses import replace

from sparkserve.cli.options import add_settings_options, request_from
from sparkserve.cli.output import print_findings, print_json
from sparkserve.host.checkpoint import with_local_model_checked
from sparkserve.models.checks import with_model_checks
from sparkserve.plan.launch import Plan
from sparkserve.plan.planner import make_plan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipes", nargs="*", metavar="RECIPE", help="names or paths (default: RECIPE in .env)"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    plans = [_plan(args, reference) for reference in args.recipes or [None]]
    if args.json:
        print_json([plan.as_json() | {"ok": plan.ok} for plan in plans])
    else:
        for plan in plans:
            print_findings(plan.findings)
            print(f"{plan.name}: {'ok' if plan.ok else 'refused'}", flush=True)
    return 0 if all(plan.ok for plan in plans) else 1


def _plan(args: argparse.Namespace, reference: str | None) -> Plan:
    plan = make_plan(replace(request_from(args, reference), assume_nodes=True))
    return with_local_model_checked(with_model_checks(plan))
