"""`sparkserve entrypoint`: what a container, and native mode, runs."""

import argparse

from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.container.entry import (
    become_selftest,
    serve,
    settle_in,
    stay_down,
    validate,
    with_cache_checked,
)
from sparkserve.plan.launch import NodePlan


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: the RECIPE setting")
    parser.add_argument("--check", action="store_true", help="validate and stop")
    parser.add_argument("--json", action="store_true", help="validate, print the plan as JSON and stop")
    parser.add_argument("--hold", action="store_true", help="after a failure, stay alive and unhealthy")
    parser.add_argument(
        "--selftest", action="store_true", help="serve a few random layers, check them and stop"
    )


def execute(args: argparse.Namespace) -> int:
    try:
        return _enter(args)
    except Exception as problem:
        if not args.hold or args.check or args.json:
            raise
        return stay_down(problem, say)


def _enter(args: argparse.Namespace) -> int:
    compile_cache = settle_in()
    validation = validate(args.recipe)
    if args.check:
        validation = with_cache_checked(validation)
    if args.json:
        order, nodes = validation.order, []
        if order is not None:
            env = {name: validation.env[name] for name in order.variables}
            nodes.append(NodePlan(order.rank, "", order.argv, env, order.command).as_json())
        findings = [finding.as_json() for finding in validation.findings]
        print_json({"recipe": validation.name, "nodes": nodes, "findings": findings})
        return 0 if validation.ok else 1
    if validation.ok or not args.hold:  # when it holds, the supervisor reports them
        print_findings(validation.findings)
    if args.check or not (validation.ok or args.hold):
        say(f"{validation.name}: {'the settings are valid' if validation.ok else 'not started'}")
        return 0 if validation.ok else 1
    if args.selftest:
        become_selftest(validation, compile_cache)
    return serve(validation, compile_cache, hold=args.hold, say=say)
