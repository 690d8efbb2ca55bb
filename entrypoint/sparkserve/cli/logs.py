"""`sparkserve logs`: show a boot's log, or explain one."""

import argparse
import os
import sys
from collections import deque
from pathlib import Path

from sparkserve.cli.output import print_json, say
from sparkserve.container.diagnosis.explain import explain
from sparkserve.container.supervisor.state import boot_logs, first_failure_log
from sparkserve.host.servers import find_server
from sparkserve.host.waiting import follow_log
from sparkserve.plan.findings import refuse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: the one that runs, or ran last")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the server ends")
    parser.add_argument("--tail", type=_count, metavar="N", help="only the last N lines")
    parser.add_argument("--first-failure", action="store_true", help="the log of the boot that failed first")
    parser.add_argument(
        "--explain",
        nargs="?",
        const="",
        metavar="FILE",
        help="name the root cause and the fix; FILE is any vLLM log, or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="with --explain: print the findings as JSON")


def execute(args: argparse.Namespace) -> int:
    if args.explain is not None:
        return _explain(args)
    folder, path = _choose(args.recipe, args.first_failure)
    with path.open("rb") as file:
        sys.stdout.buffer.writelines(file if args.tail is None else deque(file, args.tail))
        offset = file.tell()
    sys.stdout.buffer.flush()
    if args.follow and not args.first_failure:
        for chunk in follow_log(folder, path, offset):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    return 0


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number")
    return int(text)


def _choose(recipe: str | None, first_failure: bool) -> tuple[Path, Path]:
    server = find_server(recipe, running=False)
    path = (
        first_failure_log(server.folder) if first_failure else next(reversed(boot_logs(server.folder)), None)
    )
    if path is None:
        kind = "log of a failure" if first_failure else "log"
        raise refuse("no-log", f"{server.name} has no {kind} in {server.folder}", "See `sparkserve status`.")
    return server.folder, path


def _explain(args: argparse.Namespace) -> int:
    source: int | Path
    if args.explain == "-":
        source = sys.stdin.fileno()
    elif os.path.exists(args.explain) or "/" in args.explain or args.explain.endswith((".log", ".txt")):
        source = Path(args.explain)
    else:
        _, source = _choose(args.explain or args.recipe, args.first_failure)
    with open(source, encoding="utf-8-sig", errors="replace") as lines:
        findings = explain(lines)
    if args.json:
        print_json({"findings": [finding.as_json() for finding in findings]})
    elif findings:
        print(*findings, sep="\n")
    else:
        say("The log shows no failure that sparkserve knows.")
    return 0
