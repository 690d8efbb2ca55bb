"""`sparkserve top`: speed, requests, cache and memory of what runs, kept up to date."""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sparkserve.cli.options import parse_seconds
from sparkserve.host.servers import find_server, list_servers, look_up
from sparkserve.protocol.state import describe
from sparkserve.watch.meter import Activity, Meter
from sparkserve.watch.text import activity_lines


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all that run")
    parser.add_argument(
        "--interval", type=parse_seconds, default=1.0, metavar="TIME", help="between updates (default: 1s)"
    )
    parser.add_argument("--once", action="store_true", help="print once, as is done without a terminal")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing, also without a terminal")
    parser.add_argument("--json", action="store_true", help="print each update as one line of JSON")


def execute(args: argparse.Namespace) -> int:
    updates = _updates(find_server(args.recipe).name if args.recipe else None, args.interval)
    with suppress(KeyboardInterrupt):  # the usual way to leave
        if sys.stdout.isatty() and not (args.json or args.once):
            with Live(console=Console(), auto_refresh=False) as live:
                for activities in updates:
                    live.update(Text(_screen(activities)), refresh=True)
        for activities in islice(updates, None if args.follow and not args.once else 1):
            print(
                json.dumps(list(map(_as_json, activities))) if args.json else _screen(activities), flush=True
            )
    return 0


def _updates(name: str | None, interval: float) -> Iterator[list[Activity]]:
    meter = Meter()
    while True:
        yield meter.look([look_up(name)] if name else [each for each in list_servers() if each.running])
        time.sleep(interval)


def _as_json(activity: Activity) -> dict[str, object]:
    state = activity.server.state
    return {
        "recipe": activity.server.name,
        "status": state.status if state else None,
        **activity.as_json(),
        "findings": [finding.as_json() for finding in activity.findings],
    }


def _screen(activities: Sequence[Activity]) -> str:
    blocks = []
    for activity in activities:
        server = activity.server
        lines = [f"{server.name}: {describe(server.state) if server.state else 'unknown'}"]
        lines += activity_lines(activity)
        blocks.append("\n".join([*lines, *map(str, activity.findings)]))
    return "\n\n".join(blocks) or "Nothing is running."
