"""`sparkserve download`: fetch and verify a recipe's weights, and repair damaged files."""

import argparse
from dataclasses import replace

from sparkserve.cli.options import add_settings_options, request_from
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.plan.planner import make_plan
from sparkserve.weights.ensure import ensure_weights
from sparkserve.weights.needs import weights_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a name or a path (default: RECIPE in .env)"
    )
    parser.add_argument("--rehash", action="store_true", help="also hash the files that seem unchanged")
    parser.add_argument(
        "--update", action="store_true", help="where the recipe pins no commit, move on to the newest one"
    )
    parser.add_argument("--json", action="store_true", help="print the folders and findings as JSON")
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    request = request_from(args, args.recipe, reach="newest" if args.update else "hub")
    launch = make_plan(replace(request, assume_nodes=True)).accepted()
    snapshots = [
        ensure_weights(
            weights,
            launch.host_env,
            repair=True,
            refresh=True,
            rehash=args.rehash,
            update=args.update,
            report=say,
        )
        for weights in weights_of(launch.recipe, launch.nodes[0].argv)
    ]
    findings = [finding for snapshot in snapshots for finding in snapshot.findings]
    print_findings(findings)
    for snapshot in snapshots:
        say(f"{snapshot.repo} is ready at {snapshot.commit}.")
    if not snapshots:
        model = launch.nodes[0].argv[2]
        local = launch.recipe.model.download
        reason = f"serves the local folder {model}" if local else "has an image that fetches its own weights"
        say(f"Nothing to download: {launch.name} {reason}.")
    if args.json:
        models = [
            {"repo": each.repo, "commit": each.commit, "folder": str(each.folder)} for each in snapshots
        ]
        print_json(
            {"recipe": launch.name, "models": models, "findings": [each.as_json() for each in findings]}
        )
    else:
        for snapshot in snapshots:
            print(snapshot.folder, flush=True)
    return 0
