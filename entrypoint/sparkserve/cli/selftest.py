"""`sparkserve selftest`, and the offer of it that `run` makes before a first download."""

import argparse
from dataclasses import replace

from sparkserve.base.findings import refuse
from sparkserve.cli.options import add_settings_options, request_from
from sparkserve.cli.output import agrees, is_interactive, print_findings, print_json, say
from sparkserve.host.selftest import is_worth_offering, run_selftest
from sparkserve.plan.launch import Launch
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import Request
from sparkserve.probe.markdown import selftest_markdown
from sparkserve.protocol.selftest import SelftestResult


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a name or a path (default: RECIPE in .env)"
    )
    parser.add_argument(
        "--native", action="store_true", help="run in a venv made from the lock, without Docker"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    result = _test(request_from(args, args.recipe), args.native)
    if args.json:
        print_json(result.as_json())
    else:
        print(selftest_markdown(result), flush=True)
    print_findings(result.findings)
    return 0 if result.passed else 1


def offer(request: Request, launch: Launch, *, native: bool, may_ask: bool) -> None:
    """Ask, on a terminal, whether to test first. Raises `Refusal` if the test is run and fails."""
    if not is_worth_offering(launch):
        return
    pitch = "A self-test shows whether this machine can serve the model, before its weights are downloaded"
    if not (may_ask and is_interactive()):
        say(f"{pitch}: sparkserve selftest {launch.name}")
        return
    if not agrees(f"{pitch}. Run it now?", default=True):
        return
    result = _test(request, native)
    say(selftest_markdown(result))
    print_findings(result.findings)
    if not result.passed:
        fix = (
            "Please send us the file that `sparkserve report` writes. To download anyway, answer n next time."
        )
        raise refuse("selftest-failed", "the self-test failed, so nothing was downloaded", fix)


def _test(request: Request, native: bool) -> SelftestResult:
    plan = make_plan(replace(request, solo=True, image="no-docker" if native else request.image))
    launch = plan.accepted()
    print_findings(plan.findings)
    return run_selftest(launch, want_native=native, say=say)
