"""`sparkserve logs`: show a boot's log, or explain one."""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.container.diagnosis.explain import explain
from sparkserve.container.diagnosis.lines import bounded_lines
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster.ssh import on_each, refusals
from sparkserve.host.logs import Piece, RankLog, follow_all, labelled, logs_of
from sparkserve.host.servers import Server, find_server
from sparkserve.protocol.state import first_failure_log


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: the one that runs, or ran last")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the server ends")
    parser.add_argument("--tail", type=_count, metavar="N", help="only the last N lines")
    parser.add_argument("--rank", type=_count, metavar="N", help="on several nodes: only this rank's log")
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
    if (source := _log_file(args.explain)) is not None:
        with open(source, "rb") as log:
            return _report(_explain_file(log, args.explain), args.json)
    server = find_server(args.explain or args.recipe, running=False)
    logs = logs_of(server)
    if args.rank and args.rank >= len(logs):
        have = f"ranks 0 to {len(logs) - 1}" if len(logs) > 1 else "only rank 0"
        raise refuse("no-log", f"{server.name} has {have}", "See `sparkserve status`.")
    return _show(server, logs if args.rank is None else [logs[args.rank]], args, on_cluster=len(logs) > 1)


def _show(server: Server, logs: Sequence[RankLog], args: argparse.Namespace, *, on_cluster: bool) -> int:
    """Print or explain these ranks' logs. A node that cannot be reached is named, and the rest are shown."""
    tail = args.tail if args.explain is None else None
    results = on_each(lambda log: log.read(first_failure=args.first_failure, tail=tail), logs)
    pieces = {log: piece for log, piece in zip(logs, results, strict=True) if isinstance(piece, Piece)}
    problems = refusals(results)
    follow = args.follow and not args.first_failure and args.explain is None
    if not (pieces or (follow and on_cluster)):
        raise Refusal(*problems) if problems else _no_log(server, args.first_failure)
    if args.explain is not None:
        found = {log.rank: _explain(io.BytesIO(piece.text)) for log, piece in pieces.items()}
        _report(ranks.diagnosis(found) if on_cluster else found[0], args.json)
        if not (args.first_failure or any(found.values())) and first_failure_log(server.folder):
            say("An earlier boot failed. Add --first-failure to explain that one.")
    else:
        for log, piece in pieces.items():
            _write(labelled(log, [piece.text]) if len(logs) > 1 else [piece.text])
    if follow:
        for chunk in follow_all(
            server, logs, pieces, lambda found: say(str(replace(found, level="warning")))
        ):
            _write([chunk])
        return 0
    print_findings(problems)
    return int(bool(problems))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number")
    return int(text)


def _write(chunks: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


def _no_log(server: Server, first_failure: bool) -> Refusal:
    kind = "log of a failure" if first_failure else "log"
    return refuse("no-log", f"{server.name} has no {kind} in {server.folder}", "See `sparkserve status`.")


def _log_file(word: str | None) -> int | Path | None:
    """What follows `--explain`, unless it is a recipe's name."""
    if word == "-":
        return sys.stdin.fileno()
    if word and (os.path.exists(word) or "/" in word or word.endswith((".log", ".txt"))):
        return Path(word)
    return None


def _explain(log: BinaryIO) -> list[Finding]:
    with io.TextIOWrapper(log, encoding="utf-8-sig", errors="replace") as lines:
        return explain(bounded_lines(lines))


def _explain_file(log: BinaryIO, name: str) -> list[Finding]:
    fix = "Unpack it, or save it as UTF-8. `iconv -c -f UTF-8 -t UTF-8 FILE` drops a few stray bytes."
    label = "the input" if name == "-" else name
    not_text = refuse("log-not-text", f"{label} is not UTF-8 text", fix)
    with io.TextIOWrapper(log, encoding="utf-8-sig") as file:
        lines = bounded_lines(file)
        try:
            # Further on, a power cut can leave zeros in a good log.
            if "\0" in (first := next(lines, "")):
                raise not_text
            if not first:
                raise refuse(
                    "no-log", f"{label} is empty", "Save both streams: `docker logs NAME > FILE 2>&1`."
                )
            return explain(chain([first], lines))
        except UnicodeDecodeError:
            raise not_text from None


def _report(findings: Sequence[Finding], as_json: bool) -> int:
    if as_json:
        print_json({"findings": [finding.as_json() for finding in findings]})
    elif findings:
        print(*findings, sep="\n")
    else:
        say("The log shows no failure that sparkserve knows.")
    return 0
