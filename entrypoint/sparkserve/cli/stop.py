"""`sparkserve stop`: stop one recipe, or all, on every node. The logs stay."""

import argparse

from sparkserve.cli.output import print_findings, say
from sparkserve.host import servers
from sparkserve.host.cluster.members import cluster_recipes
from sparkserve.host.cluster.ranks import stop_everywhere
from sparkserve.recipes.catalogue import recipe_name


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all")


def execute(args: argparse.Namespace) -> int:
    if args.recipe:
        names = [recipe_name(args.recipe)]
    else:
        names = sorted({*(server.name for server in servers.list_servers()), *cluster_recipes()})
    anything = failed = False
    for name in names:
        stopped, problems = stop_everywhere(name)
        if stopped:
            print(f"Stopped {name}{' where it could be reached' if problems else ''}.", flush=True)
        print_findings(problems)
        anything, failed = anything or stopped, failed or bool(problems)
    if not (anything or failed):
        say(f"{args.recipe} is not running." if args.recipe else "Nothing is running.")
    return int(failed)
