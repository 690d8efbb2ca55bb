"""`sparkserve stop`: stop one recipe, or all. The logs stay."""

import argparse

from sparkserve.cli.output import print_findings, say
from sparkserve.host import servers
from sparkserve.plan.catalogue import recipe_name
from sparkserve.plan.findings import Refusal


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all")


def execute(args: argparse.Namespace) -> int:
    chosen = [servers.look_up(recipe_name(args.recipe))] if args.recipe else servers.list_servers()
    stopped = failed = False
    for server in chosen:
        try:
            if servers.stop(server):
                print(f"Stopped {server.name}.", flush=True)
                stopped = True
        except Refusal as refusal:  # the others are still stopped
            print_findings(refusal.findings)
            failed = True
    if not (stopped or failed):
        say(f"{args.recipe} is not running." if args.recipe else "Nothing is running.")
    return int(failed)
