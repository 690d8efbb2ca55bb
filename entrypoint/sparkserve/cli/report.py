"""`sparkserve report`"""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.base.paths import state_root
from sparkserve.cli.live import live_progress
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.cli.probing import add_server_options, add_smoke_options, check_writable, storable_text, write
from sparkserve.cli.report_limits import mention_pausing, with_budget, with_kernels
from sparkserve.cli.target import find_target, known_models
from sparkserve.host.doctor.checkup import full_checkup
from sparkserve.host.doctor.judge import Needs
from sparkserve.host.servers import look_up
from sparkserve.probe.bench import bench
from sparkserve.probe.report import FULL, QUICK, Report
from sparkserve.probe.smoke import smoke
from sparkserve.probe.target import Target, is_loopback
from sparkserve.protocol.selftest import SelftestResult, read_result
from sparkserve.recipes.catalogue import recipe_name

_Part = TypeVar("_Part")


def configure(parser: argparse.ArgumentParser) -> None:
    add_server_options(parser)
    add_smoke_options(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: sparkserve-report-TIME.md in this folder"
    )
    parser.add_argument("--quick", action="store_true", help="measure one small case only")
    parser.add_argument(
        "--pause-server",
        action="store_true",
        help="on a Spark: if the kernels' benchmark needs its memory, stop the server and start it again",
    )
    parser.add_argument(
        "--note",
        type=storable_text,
        metavar="TEXT",
        help="kept in the report: say what sparkserve cannot see",
    )
    parser.add_argument("--json", action="store_true", help="print the report's data, not the file's name")


def _selftests(recipe: str | None) -> list[SelftestResult]:
    """The stored self-test of this recipe, or of every recipe."""
    folders = [state_root() / recipe_name(recipe)] if recipe else sorted(state_root().glob("*/"))
    return [result for folder in folders if (result := read_result(folder))]


def _gather(args: argparse.Namespace) -> Report:
    findings: list[Finding] = []

    def attempt(part: Callable[[], _Part]) -> _Part | None:
        """Run one part and keep its refusal: a report of what went wrong is worth sending too."""
        try:
            return part()
        except Refusal as refusal:
            findings.extend(refusal.findings)
            return None

    target: Target | None = None
    served = None
    try:
        target = find_target(args)
        served = target.deployment.get("recipe")
    except Refusal as refusal:
        # A failed self-test is worth a report, and then nothing serves.
        if args.url or not (selftests := _selftests(args.recipe)):
            raise
        findings += refusal.findings
    else:
        selftests = (attempt(lambda: _selftests(served)) or []) if served else []

    checkup = checks = None
    if target is None or target.deployment or is_loopback(target.url):
        say("Checking this host.")
        needs = Needs(container=target is None or target.deployment.get("mode") == "container")
        checkup = attempt(lambda: full_checkup(os.environ, needs))
    else:
        fix = "Run the report on the machine that serves."
        findings.append(warning("other-host", "the server is on another host, which was not checked", fix))
    # The running server holds the GPU, as it should.
    if checkup:
        checkup = replace(checkup, findings=tuple(f for f in checkup.findings if f.code != "memory-held"))
        findings += checkup.findings
    on_spark = bool(checkup and checkup.facts.has_gb10)
    if on_spark and served and not (args.quick or args.pause_server):
        mention_pausing()
    if target:
        with live_progress() as progress:
            checks = attempt(lambda: smoke(target, args.recall_tokens, progress, known_models()))
    benchmark = None
    if checks and checks.server_lost:
        findings.append(error("server-lost", "the server stopped answering", "Read its log."))
    elif checks and checks.chats and target:
        settings = replace(QUICK if args.quick else FULL, note=args.note)
        with live_progress() as progress:
            benchmark = attempt(lambda: bench(target, settings, progress))
        findings += benchmark.findings if benchmark else ()
    report = Report(checkup.as_json() if checkup else None, checks, benchmark, findings, selftests)
    if checks and not checks.chats:
        report = report.without("the benchmark", "the model does not chat")
    if checkup is None:
        return report.without("the host's checkup", "see the findings")
    return _with_limits(report, served, args) if on_spark else report


def _with_limits(report: Report, served: str | None, args: argparse.Namespace) -> Report:
    server = look_up(served) if served else None
    name = served or next((test.recipe for test in report.selftests), None)
    if args.quick or report.interrupted:
        report = report.without("the kernels' benchmark", "--quick" if args.quick else "interrupted")
    elif name is None:
        report = report.without("the kernels' benchmark", "no recipe of ours is serving")
    else:
        report = with_kernels(report, name, may_pause=args.pause_server)
    return with_budget(report, server)


def execute(args: argparse.Namespace) -> int:
    path = args.output or Path(f"sparkserve-report-{datetime.now():%Y%m%d-%H%M%S}.md")
    check_writable(path)
    report = _gather(args)
    write(path, report.markdown())
    if args.json:
        print_json(report.as_json())
    else:
        print(path)
    print_findings(report.findings)
    if report.smoke and not report.smoke.passed:
        failed = [outcome.check for outcome in report.smoke.outcomes if outcome.status == "failed"]
        say(f"Failed smoke checks: {', '.join(failed)}." if failed else "No smoke check applied.")
    say(report.verdict)
    say("Read the report, then attach it to an issue. Nothing has been sent.")
    if report.interrupted:
        return 130
    return 0 if report.passed else 1
