"""`sparkserve smoke`"""

import argparse
from collections import Counter

from sparkserve.cli.live import live_progress
from sparkserve.cli.output import print_json, say
from sparkserve.cli.probing import add_server_options, add_smoke_options
from sparkserve.cli.target import find_target, known_models
from sparkserve.probe.smoke import Smoke, smoke


def configure(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser)
    add_smoke_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _print(result: Smoke) -> None:
    for outcome in result.outcomes:
        status = outcome.status.upper() if outcome.status == "failed" else outcome.status
        print(f"{status:<8} {outcome.check:<15} {outcome.detail}")
        if outcome.cause:
            print(f"{'':<24} likely cause: {outcome.cause}")
    counts = Counter(outcome.status for outcome in result.outcomes)
    print(f"{result.model}: " + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))


def execute(args: argparse.Namespace) -> int:
    target = find_target(args)
    with live_progress() as progress:
        result = smoke(target, args.recall_tokens, progress, known_models())
    if args.json:
        print_json(result.as_json())
    else:
        _print(result)
    if all(outcome.status == "skipped" for outcome in result.outcomes):
        say("No check applied. Name what the model can do with --capabilities.")
    return 0 if result.passed else 1
