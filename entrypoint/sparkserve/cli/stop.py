"""`sparkserve stop`: stop one recipe, or all, on every node. The logs stay."""

import argparse

from sparkserve.cli.output import print_findings, say
from sparkserve.host import claim, native_processes, servers
from sparkserve.host.cluster.members import cluster_recipes
from sparkserve.host.control import stop_server
from sparkserve.recipes.catalogue import recipe_name


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all")


def execute(args: argparse.Namespace) -> int:
    if args.recipe:
        names = [recipe_name(args.recipe)]
    else:
        known = (server.name for server in servers.list_servers())
        names = sorted({*known, *cluster_recipes(), *claim.starting_recipes(), *native_processes.by_recipe()})
    anything = failed = False
    for name in names:
        stopped, problems = stop_server(name)
        if stopped:
            print(f"Stopped {name}{' where it could be reached' if problems else ''}.", flush=True)
        print_findings(problems)
        anything, failed = anything or stopped, failed or bool(problems)
    if not (anything or failed):
        say(f"{args.recipe} is not running." if args.recipe else "Nothing is running.")
    return int(failed)
