"""`sparkserve restart`: boot a recipe's last launch that answered, or the one before it."""

import argparse
from functools import partial

from sparkserve.cli.output import say
from sparkserve.cli.serving import boot_progress, show_start
from sparkserve.host.control import restart_server
from sparkserve.host.servers import find_server
from sparkserve.plan.launch import Plan
from sparkserve.recipes.catalogue import recipe_name


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: the one that runs, or ran last")
    parser.add_argument(
        "--previous", action="store_true", help="go back to the settings and the image before the last change"
    )
    parser.add_argument("--json", action="store_true", help="print the launch and its URL as JSON")


def execute(args: argparse.Namespace) -> int:
    name = recipe_name(args.recipe) if args.recipe else find_server(running=False).name
    restart = partial(restart_server, name, previous=args.previous, say=say, progress=boot_progress)
    return show_start(restart, Plan(name, None, ()), detach=True, as_json=args.json)
