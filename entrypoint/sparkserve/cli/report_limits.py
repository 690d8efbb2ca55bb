"""The part of `sparkserve report` that only a Spark has: the kernels' benchmark and the byte budget."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from sparkserve.base.console import format_size
from sparkserve.base.findings import Refusal, error
from sparkserve.cli.output import say
from sparkserve.cli.serving import boot_progress, handle_endings
from sparkserve.host import fetch, history, servers
from sparkserve.host.control import stop_server
from sparkserve.host.kernel_benchmark import NEEDED_BYTES, run_kernel_benchmark
from sparkserve.host.loan import borrowing
from sparkserve.plan.launch import Launch
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import host_environment, read_request
from sparkserve.probe.examiner import Skipped
from sparkserve.probe.limits.budget import against_budget
from sparkserve.probe.limits.kernels import read_kernel_run
from sparkserve.probe.report import Report


def _has_room() -> bool:
    return psutil.virtual_memory().available >= NEEDED_BYTES


def mention_pausing() -> None:
    """Say, before the long wait, that the report will lack the kernels' benchmark."""
    if not _has_room():
        say("The kernels' benchmark does not fit beside this server. With --pause-server the report has it.")


def _engine(server: servers.Server) -> tuple[Launch, str | Path]:
    """Find the image or the venv that serves this recipe, or that would."""
    if server.running and server.record and server.record.recipe.image:
        raise Skipped("this recipe runs on another image, which lacks our kernels")
    if server.running and server.record and server.record.recipe.device == "cpu":
        raise Skipped("this recipe runs on the CPU")
    launch_id = server.state.launch_id if server.running and server.state else ""
    if stored := history.read_history(server.name).with_id(launch_id):
        return history.revived(stored.launch), stored.runtime
    launch = make_plan(replace(read_request(server.name, host_environment()), solo=True)).accepted()
    return launch, fetch.runtime_for(launch, want_native=False, say=say)


def with_kernels(report: Report, name: str, *, may_pause: bool) -> Report:
    """Add the kernels' benchmark, or why it was not run. Whatever happens, the report so far is kept."""
    try:
        server = servers.look_up(name)
        launch, runtime = _engine(server)
        with ExitStack() as afterwards:
            if may_pause and server.running and not _has_room():
                handle_endings(detach=False)
                afterwards.enter_context(borrowing(name, say=say, progress=boot_progress))
                say(f"Stopping {name} for the kernels' benchmark.")
                if problems := stop_server(name)[1]:
                    raise Refusal(*problems)
            if not _has_room():
                advice = "; --pause-server makes room" if server.running and not may_pause else ""
                raise Skipped(f"it needs {format_size(NEEDED_BYTES)} of free memory{advice}")
            say("Running the kernels' benchmark.")
            run, findings = read_kernel_run(*run_kernel_benchmark(launch, runtime))
            report = replace(report, kernels=run, findings=[*report.findings, *findings])
    except Skipped as reason:
        return report.without("the kernels' benchmark", str(reason))
    except Refusal as refusal:
        return replace(report, findings=[*report.findings, *refusal.findings])
    except KeyboardInterrupt:
        cut = error("interrupted", "the kernels' benchmark was interrupted", "Run the report again.")
        return replace(report, findings=[*report.findings, cut])
    return report


def with_budget(report: Report, server: servers.Server | None) -> Report:
    try:
        if not (server and server.record):
            raise Skipped("no recipe of ours is serving")
        if report.bench is None:
            raise Skipped("no speed was measured")
        read_gb_s = report.kernels.read_gb_s if report.kernels else None
        budget = against_budget(report.bench, server.record, read_gb_s)
    except Skipped as reason:
        return report.without("the byte budget", str(reason))
    return replace(report, budget=budget, findings=[*report.findings, *budget.findings()])
