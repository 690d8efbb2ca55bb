"""`sparkserve status`: what runs, and how it is doing."""

import argparse
from typing import Any

from sparkserve.cli.output import print_findings, print_json, print_table, say
from sparkserve.container.supervisor.state import describe
from sparkserve.host.servers import Server, find_server, list_servers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all that run or have failed")
    parser.add_argument("--json", action="store_true", help="print the states as JSON")


def execute(args: argparse.Namespace) -> int:
    if args.recipe:
        shown = [find_server(args.recipe, running=False)]
    else:
        shown = [
            server for server in list_servers() if not (server.state and server.state.status == "stopped")
        ]
    if args.json:
        print_json([_as_json(server) for server in shown])
    elif not shown:
        say("Nothing is running.")
    else:
        print_table(("Recipe", "Mode", "URL", "State"), [_cells(server) for server in shown])
        for server in shown:
            print_findings([*server.findings, *(server.state.findings if server.state else ())])
    return 0


def _cells(server: Server) -> tuple[str, ...]:
    url = f"{server.record.url}/v1" if server.record else "-"
    return server.name, server.mode or "-", url, describe(server.state) if server.state else "unknown"


def _as_json(server: Server) -> dict[str, Any]:
    return {
        "recipe": server.name,
        "running": server.running,
        "mode": server.mode,
        "url": f"{server.record.url}/v1" if server.record else None,
        "state": server.state.as_json() if server.state else None,
        "findings": [finding.as_json() for finding in server.findings],
    }
