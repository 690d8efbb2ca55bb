"""`sparkserve run`, which is what `./run-recipe.sh` calls."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import replace

from sparkserve.cli.options import add_setting_option, add_settings_options, request_from
from sparkserve.cli.output import print_findings, print_json
from sparkserve.plan.launch import Plan
from sparkserve.plan.planner import make_plan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RECIPE] [options] [-- VLLM_ARGS]"
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a name or a path (default: RECIPE in .env)"
    )
    parser.add_argument(
        "--solo", action="store_true", help="use this machine alone, whatever CLUSTER_NODES says"
    )
    parser.add_argument("-d", "--daemon", action="store_true", help="return once the model answers")
    parser.add_argument("--dry-run", action="store_true", help="check and print what would run")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--native", action="store_true", help="run in a venv made from the lock, without Docker"
    )
    add_settings_options(parser)
    add_setting_option(parser, "PORT", "--port", metavar="N")
    add_setting_option(parser, "CLUSTER_NODES", "-n", "--nodes", metavar="HEAD,WORKER")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    args.passthrough = argv[split + 1 :]
    return args


def execute(args: argparse.Namespace) -> int:
    request = replace(request_from(args, args.recipe, args.passthrough), solo=args.solo)
    plan = make_plan(request)
    if args.dry_run or not plan.ok:
        if args.json:
            print_json(plan.as_json())
        elif args.dry_run:
            _print_commands(plan)
        if not (args.json and args.dry_run):
            print_findings(plan.findings)
        return 0 if plan.ok else 1

    from sparkserve.cli.serving import serve  # a dry run does not pay for these imports

    print_findings(plan.findings)
    return serve(request, plan, native=args.native, detach=args.daemon, as_json=args.json)


def _print_commands(plan: Plan) -> None:
    for node in plan.launch.nodes if plan.launch else ():
        shown = node.as_json()
        lines = [f"{name}={shlex.quote(value)}" for name, value in shown["env"].items()]
        for position, word in enumerate(shown["argv"]):
            if position == 0 or word.startswith("--"):
                lines.append("  " * bool(position) + shlex.quote(word))
            else:
                lines[-1] += f" {shlex.quote(word)}"
        print(f"# {plan.name}, rank {node.rank} on {node.address}")
        print(" \\\n".join(lines), flush=True)
