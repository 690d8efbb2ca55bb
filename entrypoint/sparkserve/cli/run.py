"""`sparkserve run`, which is what `./run-recipe.sh` calls."""

import argparse
import shlex
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from sparkserve.base.entries import shown
from sparkserve.base.findings import has_errors
from sparkserve.base.paths import env_file_in, working_folder
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.cli.run_options import configure as configure
from sparkserve.cli.run_options import parse as parse
from sparkserve.cli.run_options import request_of
from sparkserve.host.checkpoint import with_local_model_checked
from sparkserve.models.checks import check_before_download, with_model_checks
from sparkserve.plan.launch import Plan
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request, read_entries


def execute(args: argparse.Namespace) -> int:
    if args.list:
        from sparkserve.cli import list as catalogue

        return catalogue.execute(args)
    if args.discover:
        _discover(args)
    if args.show_env and (status := _show_env(args)):
        return status
    if (args.discover or args.show_env) and args.recipe is None:
        return 0
    with ExitStack() as claimed:
        return _run(args, claimed)


def _claim(args: argparse.Namespace, claimed: ExitStack, name: str) -> None:
    """From here until the server answers, `status` shows this start and `stop` cancels it."""
    if not (args.dry_run or args.build_only or args.download_only):
        from sparkserve.cli.serving import handle_endings
        from sparkserve.host import claim

        handle_endings(args.daemon)
        claimed.enter_context(claim.starting(name))


def _run(args: argparse.Namespace, claimed: ExitStack) -> int:
    request = request_of(args, partial(_claim, args, claimed))
    only_fetching = args.build_only or args.download_only
    # A start does not trust what an earlier one saw: the tag or a mod may have changed since.
    request = replace(request, image="remembered" if args.dry_run else "unseen")
    if args.native:
        request = replace(request, image="no-docker")
    if only_fetching and not args.solo:
        request = replace(request, assume_nodes=True)
    plan = with_model_checks(make_plan(request))
    if not (args.dry_run or args.json) and (plan.launch and plan.launch.recipe.script_mods):
        from sparkserve.cli import source

        if source.offer_sources(request, plan):
            plan = with_model_checks(make_plan(request))
        if plan.ok and (args.build_only or not args.download_only):
            source.ask_about_scripts(plan)
    if args.dry_run or not plan.ok:
        return _report(with_local_model_checked(plan), args)
    _claim(args, claimed, plan.name)
    return _fetch_and_serve(request, plan, args, claimed)


def _fetch_and_serve(request: Request, plan: Plan, args: argparse.Namespace, claimed: ExitStack) -> int:
    from sparkserve.cli import selftest  # a dry run does not pay for these imports
    from sparkserve.host import fetch

    only_fetching, afresh = args.build_only or args.download_only, args.force_build
    if plan.accepted().recipe.needs_container and (args.build_only or not args.download_only):
        request = fetch.look_at_image(
            request, plan.accepted(), starting=not only_fetching, afresh=afresh, say=say
        )
        if not (plan := with_model_checks(make_plan(request))).ok:
            return _report(plan, args)
        afresh = afresh and not plan.accepted().recipe.needs_container
    launch, result = plan.accepted(), plan.as_json()
    print_findings(plan.findings)
    if args.download_only or not args.build_only:
        selftest.offer(request, launch, native=args.native, may_ask=not args.json)
    if args.build_only or afresh:
        result["image"] = fetch.prepare_engine(launch, want_native=args.native, afresh=afresh, say=say)
    if args.download_only or args.force_download:
        check_before_download(launch, say)
        fetch.download(launch, say, afresh=args.force_download)
    if only_fetching:
        say(f"{launch.name} is prepared on this machine. A start copies what other nodes lack.")
        if args.json:
            print_json(result)
        elif args.build_only:
            print(result["image"], flush=True)
        return 0

    from sparkserve.cli.serving import serve

    return serve(
        request, plan, native=args.native, detach=args.daemon, as_json=args.json, on_answer=claimed.close
    )


def _report(plan: Plan, args: argparse.Namespace) -> int:
    if args.json:
        print_json(plan.as_json())
    elif args.dry_run:
        _print_commands(plan)
    if not (args.json and args.dry_run):
        print_findings(plan.findings)
    return 0 if plan.ok else 1


def _discover(args: argparse.Namespace) -> None:
    if args.dry_run:
        say("--discover is left out: a dry run opens no connection.")
        return
    from sparkserve.cli.discover import discover

    discover(args.config or env_file_in(working_folder()))


def _show_env(args: argparse.Namespace) -> int:
    entries, findings = read_entries(working_folder(), args.config)
    for entry in entries:
        line = f"{entry.name}={shown(entry.name, entry.value)}"
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)
    if not entries:
        say(f"{args.config or env_file_in(working_folder())} sets nothing.")
    if args.recipe is None:  # otherwise the plan reports them
        print_findings(findings)
    return int(args.recipe is None and has_errors(findings))


def _print_commands(plan: Plan) -> None:
    for node in plan.launch.nodes if plan.launch else ():
        printable = node.as_json()
        lines = [f"{name}={shlex.quote(value)}" for name, value in printable["env"].items()]
        for position, word in enumerate(printable["argv"]):
            if position == 0 or word.startswith("--"):
                lines.append(("  " if position else "") + shlex.quote(word))
            else:
                lines[-1] += f" {shlex.quote(word)}"
        print(f"# {plan.name}, rank {node.rank} on {node.address}")
        print(" \\\n".join(lines), flush=True)
