"""`sparkserve status`: what runs, and how it is doing, on every node."""

import argparse
from dataclasses import dataclass, replace
from typing import Any

from sparkserve.base.findings import Finding, Refusal, refuse, warning
from sparkserve.cli.output import print_findings, print_json, print_table, say
from sparkserve.gateway.record import running_gateway
from sparkserve.host import claim, native_processes
from sparkserve.host.cluster.members import ClusterRecord
from sparkserve.host.cluster.ranks import Rank, cluster_of, first_failure, look_at
from sparkserve.host.cluster.ssh import on_all
from sparkserve.host.history import running_launch
from sparkserve.host.servers import Server, find_server, list_servers, look_up
from sparkserve.plan.launch import local_url
from sparkserve.protocol.state import describe
from sparkserve.recipes.catalogue import recipe_name
from sparkserve.watch.meter import Activity, Meter
from sparkserve.watch.text import activity_lines


@dataclass(frozen=True)
class _Entry:
    server: Server
    cluster: ClusterRecord | None = None
    ranks: tuple[Rank, ...] = ()
    preparing: bool = False
    """A launcher is at work, and no supervisor runs yet."""
    orphans: str = ""
    """The ids of native processes that no supervisor is known for."""
    activity: Activity | None = None

    @property
    def summary(self) -> str:
        if self.preparing:
            return "preparing: checks, image and weights"
        return describe(self.server.state) if self.server.state else "unknown"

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
        if self.orphans:
            message = f"{self.server.name} has processes that its state folder does not know: {self.orphans}"
            strays.append(
                warning("stray-process", message, f"`sparkserve stop {self.server.name}` ends them.")
            )
        known = [*self.server.findings, *unasked, *strays]
        unmeasured = self.activity.findings if self.activity else ()
        return known + [found for found in unmeasured if found.code not in {each.code for each in known}]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="default: all that run or have failed")
    parser.add_argument("--json", action="store_true", help="print the states as JSON")
    parser.add_argument("--key", action="store_true", help="print the running server's API key, and no more")


def execute(args: argparse.Namespace) -> int:
    if args.key:
        print(_key_of(find_server(args.recipe)))
        return 0
    entries = _entries(args.recipe)
    shown = _with_activity(on_all(_with_ranks, entries))
    if args.json:
        print_json([_as_json(entry) for entry in shown])
    elif not shown:
        say("Nothing is running.")
    else:
        print_table(("Recipe", "Mode", "URL", "State"), [row for entry in shown for row in _rows(entry)])
        for entry in shown:
            if entry.activity:
                print(f"\n{entry.server.name}", *activity_lines(entry.activity), sep="\n", flush=True)
        for entry in shown:
            prefix = f"{entry.server.name}: " if len(shown) > 1 else ""
            print_findings(
                replace(found, message=prefix + found.message)
                for found in (*entry.problems, *_findings(entry))
            )
    if not args.json and (gateway := running_gateway()):
        names, url = (
            ", ".join(model.name for model in gateway.models),
            local_url(gateway.address, gateway.port),
        )
        say(f"\nThe gateway serves {names} at {url}/v1")
    return 0


def _with_activity(entries: list[_Entry]) -> list[_Entry]:
    """Measure the servers that run."""
    measured = {
        each.server.name: each for each in Meter().look([e.server for e in entries if e.server.running])
    }
    return [replace(entry, activity=measured.get(entry.server.name)) for entry in entries]


def _key_of(server: Server) -> str:
    if (launch := running_launch(server)) is None:
        message = f"the launcher has no copy of how {server.name} was started"
        raise refuse("no-key", message, "Under plain Compose the key is API_KEY in .env.")
    if launch.api_key is None:
        raise refuse("no-key", f"{server.name} has no API key", "Send requests without one.")
    return launch.api_key


def _entries(recipe: str | None) -> list[_Entry]:
    """List the named recipe, or all but the stopped ones."""
    starting, processes = claim.starting_recipes(), native_processes.by_recipe()
    active = {*starting, *processes}
    if recipe:
        names = {recipe_name(recipe)} & active or {find_server(recipe, running=False).name}
    else:
        names = active | {server.name for server in list_servers()}
    entries = []
    for name in sorted(names):
        entry = _with_cluster(look_up(name))
        if name in starting and not entry.server.running:
            entry = _Entry(replace(entry.server, state=None, record=None), preparing=True)
        elif name in processes and not entry.server.running:
            entry = replace(entry, orphans=native_processes.pids(processes[name]))
        if recipe or entry.orphans or not _is_stopped(entry):
            entries.append(entry)
    return entries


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
        (server.name, server.mode or "-", url, entry.summary),
        *((f"  rank {rank.number}", "worker", rank.address, rank.summary) for rank in entry.ranks[1:]),
    ]


def _as_json(entry: _Entry) -> dict[str, Any]:
    server = entry.server
    shown = {
        "recipe": server.name,
        "running": server.running,
        "preparing": entry.preparing,
        "mode": server.mode,
        "url": f"{server.record.url}/v1" if server.record else None,
        "state": server.state.as_json() if server.state else None,
        **(entry.activity or Activity(server, None, (), ())).as_json(),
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
