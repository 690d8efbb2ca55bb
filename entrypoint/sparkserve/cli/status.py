"""`sparkserve status`: what runs, and how it is doing, on every node."""

import argparse
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.base.findings import Finding, Refusal, warning
from sparkserve.cli.output import print_findings, print_json, print_table, say
from sparkserve.host.cluster.members import ClusterRecord
from sparkserve.host.cluster.ranks import Rank, cluster_of, first_failure, look_at
from sparkserve.host.cluster.ssh import on_all
from sparkserve.host.servers import Server, find_server, list_servers
from sparkserve.protocol.state import describe


@dataclass(frozen=True)
class _Entry:
    server: Server
    cluster: ClusterRecord | None = None
    ranks: tuple[Rank, ...] = ()

    @property
    def problems(self) -> list[Finding]:
        """What kept a file from being read, or a node from being asked."""
        unasked = [replace(rank.problem, level="warning") for rank in self.ranks if rank.problem]
        strays = [
            warning(
                "stray-rank",
                f"rank {member.rank} of an earlier start may still run on {member.address}",
                f"`sparkserve stop {self.server.name}` tries that node again, and stops the others too.",
            )
            for member in (self.cluster.strays if self.cluster else ())
        ]
        return [*self.server.findings, *unasked, *strays]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all that run or have failed")
    parser.add_argument("--json", action="store_true", help="print the states as JSON")


def execute(args: argparse.Namespace) -> int:
    if args.recipe:
        entries = [_with_cluster(find_server(args.recipe, running=False))]
    else:
        entries = [entry for entry in map(_with_cluster, list_servers()) if not _is_stopped(entry)]
    shown = on_all(_with_ranks, entries)
    if args.json:
        print_json([_as_json(entry) for entry in shown])
    elif not shown:
        say("Nothing is running.")
    else:
        print_table(("Recipe", "Mode", "URL", "State"), [row for entry in shown for row in _rows(entry)])
        for entry in shown:
            print_findings([*entry.problems, *_findings(entry)])
    return 0


def _with_cluster(server: Server) -> _Entry:
    try:
        return _Entry(server, cluster_of(server))
    except Refusal as refusal:
        damage = (replace(finding, level="warning") for finding in refusal.findings)
        return _Entry(replace(server, findings=(*server.findings, *damage)))


def _is_stopped(entry: _Entry) -> bool:
    state = entry.server.state
    return bool(state and state.status == "stopped") and not (entry.cluster and entry.cluster.unstopped)


def _with_ranks(entry: _Entry) -> _Entry:
    return replace(entry, ranks=tuple(look_at(entry.server, entry.cluster))) if entry.cluster else entry


def _findings(entry: _Entry) -> list[Finding]:
    own = entry.server.state.findings if entry.server.state else []
    if not entry.ranks:
        return own
    # The workers' warnings have reached the head.
    return [*(finding for finding in own if finding.level == "warning"), *first_failure(entry.ranks)]


def _rows(entry: _Entry) -> list[tuple[str, ...]]:
    server = entry.server
    url = f"{server.record.url}/v1" if server.record else "-"
    return [
        (server.name, server.mode or "-", url, describe(server.state) if server.state else "unknown"),
        *((f"  rank {rank.number}", "worker", rank.address, rank.summary) for rank in entry.ranks[1:]),
    ]


def _as_json(entry: _Entry) -> dict[str, Any]:
    server = entry.server
    shown = {
        "recipe": server.name,
        "running": server.running,
        "mode": server.mode,
        "url": f"{server.record.url}/v1" if server.record else None,
        "state": server.state.as_json() if server.state else None,
        "findings": [finding.as_json() for finding in entry.problems],
    }
    if not entry.cluster:
        return shown
    nodes = [
        {
            "rank": rank.number,
            "address": rank.address,
            "reachable": rank.problem is None,
            "state": rank.state.as_json() if rank.state else None,
        }
        for rank in entry.ranks
    ]
    failure = [finding.as_json() for finding in first_failure(entry.ranks)]
    return shown | {"layout": entry.cluster.layout, "nodes": nodes, "first_failure": failure}
