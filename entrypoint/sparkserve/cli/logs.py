"""`sparkserve logs`: show a boot's log, or explain one."""

import argparse
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from queue import Queue

from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.container.diagnosis.explain import explain
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster.logs import Piece, RankLog, rank_logs
from sparkserve.host.cluster.ssh import on_each, refusals
from sparkserve.host.servers import Server, find_server
from sparkserve.host.waiting import follow_log
from sparkserve.protocol.state import boot_logs, first_failure_log, is_supervised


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
    if (source := _foreign_log(args.explain)) is not None:
        return _report(_explain_file(source), args.json)
    server = find_server(args.explain or args.recipe, running=False)
    roster = ranks.cluster_of(server)
    logs = rank_logs(server.name, server.folder, roster) if roster else []
    if args.rank and args.rank >= len(logs):
        have = f"ranks 0 to {len(logs) - 1}" if logs else "only rank 0"
        raise refuse("no-log", f"{server.name} has {have}", "See `sparkserve status`.")
    if logs:
        return _of_ranks(server, logs if args.rank is None else [logs[args.rank]], args)
    path = _choose(server, args.first_failure)
    if args.explain is not None:
        return _report(_explain_file(path), args.json)
    with path.open("rb") as file:
        _write(file if args.tail is None else deque(file, args.tail))
        offset = file.tell()
    if args.follow and not args.first_failure:
        for chunk in follow_log(server.folder, path, offset):
            _write([chunk])
    return 0


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number")
    return int(text)


def _write(chunks: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(chunks)
    sys.stdout.buffer.flush()


def _choose(server: Server, first_failure: bool) -> Path:
    path = (
        first_failure_log(server.folder) if first_failure else next(reversed(boot_logs(server.folder)), None)
    )
    if path is None:
        raise _no_log(server, first_failure)
    return path


def _no_log(server: Server, first_failure: bool) -> Refusal:
    kind = "log of a failure" if first_failure else "log"
    return refuse("no-log", f"{server.name} has no {kind} in {server.folder}", "See `sparkserve status`.")


def _foreign_log(word: str | None) -> int | Path | None:
    """What follows `--explain`, unless it is a recipe's name."""
    if word == "-":
        return sys.stdin.fileno()
    if word and (os.path.exists(word) or "/" in word or word.endswith((".log", ".txt"))):
        return Path(word)
    return None


def _explain_file(source: int | Path) -> list[Finding]:
    with open(source, encoding="utf-8-sig", errors="replace") as lines:
        return explain(lines)


def _report(findings: Sequence[Finding], as_json: bool) -> int:
    if as_json:
        print_json({"findings": [finding.as_json() for finding in findings]})
    elif findings:
        print(*findings, sep="\n")
    else:
        say("The log shows no failure that sparkserve knows.")
    return 0


def _of_ranks(server: Server, logs: Sequence[RankLog], args: argparse.Namespace) -> int:
    """A node that cannot be reached is named, and the others' logs are still shown."""
    tail = args.tail if args.explain is None else None
    results = on_each(lambda log: log.read(first_failure=args.first_failure, tail=tail), logs)
    pieces = {log: piece for log, piece in zip(logs, results, strict=True) if isinstance(piece, Piece)}
    problems = refusals(results)
    follow = args.follow and not args.first_failure and args.explain is None
    if not (pieces or follow):
        raise Refusal(*problems) if problems else _no_log(server, args.first_failure)
    if args.explain is not None:
        found = {
            log.rank: explain(piece.text.decode(errors="replace").splitlines())
            for log, piece in pieces.items()
        }
        _report(ranks.diagnosis(found), args.json)
    else:
        for log, piece in pieces.items():
            _write(_labelled(log, [piece.text]) if len(logs) > 1 else [piece.text])
    if follow:
        _follow(server, logs, pieces)
        return 0
    print_findings(problems)
    return int(bool(problems))


def _labelled(log: RankLog, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines only, so that the ranks' lines cannot run into each other."""
    label, rest = f"rank {log.rank} | ".encode(), b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield b"".join(label + line + b"\n" for line in lines)
    if rest:
        yield label + rest + b"\n"


def _follow(server: Server, logs: Sequence[RankLog], seen: dict[RankLog, Piece]) -> None:
    queue: Queue[bytes | None] = Queue(maxsize=64)

    def pump(log: RankLog) -> None:
        chunks = log.follow(
            seen.get(log),
            lambda found: say(str(replace(found, level="warning"))),
            lambda: is_supervised(server.folder),
        )
        try:
            for chunk in _labelled(log, chunks) if len(logs) > 1 else chunks:
                queue.put(chunk)
        finally:
            queue.put(None)

    for log in logs:
        threading.Thread(target=pump, args=(log,), daemon=True).start()
    for _ in logs:
        while (chunk := queue.get()) is not None:
            _write([chunk])
