"""The ranks of a server on all its nodes: see how they are, name the first to fail, and stop them."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error
from sparkserve.host import servers
from sparkserve.host.cluster.members import ClusterRecord, Member, read_cluster_record, write_cluster_record
from sparkserve.host.cluster.ssh import Node, on_each, refusals, section, sections
from sparkserve.protocol.state import LOCK_FILE, STATE_FILE, State, describe, parse_state

# What a rank says when the trouble is elsewhere.
_ECHOES = ("peer-lost", "peer-missing", "peer-closed", "rendezvous", "nccl-init", "gave-up")
_BLAMED = re.compile(r"rank \d+: ")


@dataclass(frozen=True)
class Rank:
    number: int
    address: str
    state: State | None
    """None if this start has written none there."""
    problem: Finding | None = None
    """Why the node could not be asked."""

    @property
    def summary(self) -> str:
        if self.state:
            return describe(self.state)
        return "unreachable" if self.problem else "not started"

    @property
    def errors(self) -> list[Finding]:
        if self.state is None or self.state.status == "stopped":
            return []
        return [found for found in self.state.findings if found.level == "error"]


def cluster_of(server: servers.Server) -> ClusterRecord | None:
    """Return the server's cluster record, or None unless its last start was on several nodes."""
    record = read_cluster_record(server.name)
    if record and server.state and server.state.nodes == 1 and server.state.launch_id != record.launch_id:
        return None
    return record


def list_containers(name: str, state: Path) -> str:
    """The command that prints this user's containers of a recipe. Another user's have another state."""
    filters = (f"--filter=label={servers.RECIPE_LABEL}={name}", f"--filter=volume={state}")
    return shlex.join(["docker", "ps", "--all", "--quiet", *filters])


def alive_script(folder: Path) -> str:
    """Write the script that tells whether a supervisor lives, which it does while it holds its lock."""
    lock = shlex.quote(str(folder / LOCK_FILE))
    return f"{section('alive')}; if [ -f {lock} ] && ! flock -sn 9 9<{lock}; then echo yes; fi"


def peek(name: str, launch_id: str, member: Member) -> State | None:
    folder = member.state / name
    file = shlex.quote(str(folder / STATE_FILE))
    script = f"{alive_script(folder)}\n{section('state')}; if [ -f {file} ]; then head -c 1048576 {file}; fi"
    output = sections(member.node.run(script, 30))
    if not output["state"]:
        return None
    state = parse_state(output["state"], f"{STATE_FILE} on {member.address}")
    state.alive = bool(output["alive"])
    return state if state.launch_id == launch_id else None


def look_at(server: servers.Server, roster: ClusterRecord) -> list[Rank]:
    own = server.state if server.state and server.state.launch_id == roster.launch_id else None
    ranks = [Rank(0, roster.head, own)]
    states = on_each(partial(peek, server.name, roster.launch_id), roster.workers)
    for member, state in zip(roster.workers, states, strict=True):
        if isinstance(state, Refusal):
            ranks.append(Rank(member.rank, member.address, None, state.findings[0]))
        else:
            ranks.append(Rank(member.rank, member.address, state))
    return ranks


def first_failure(ranks: Sequence[Rank]) -> list[Finding]:
    """The errors of the rank that began the present trouble, if there is any."""
    errors = _first_errors({rank.number: rank.errors for rank in ranks})
    if any(finding.code not in _ECHOES for finding in errors):
        return errors
    gone = [
        error(
            "rank-gone",
            f"rank {rank.number}: its container on {rank.address} no longer runs",
            "Start the recipe again, or that container with `docker start`. `sparkserve stop` ends the rest.",
        )
        for rank in ranks
        if rank.state and not rank.state.alive and any(other.state and other.state.alive for other in ranks)
    ]
    return gone or errors


def diagnosis(found: Mapping[int, Sequence[Finding]]) -> list[Finding]:
    """From what each rank's log shows: all the warnings, then the first failure."""
    warnings = [blame(rank, each) for rank in found for each in found[rank] if each.level == "warning"]
    errors = {rank: [each for each in found[rank] if each.level == "error"] for rank in found}
    return [*dict.fromkeys(warnings), *_first_errors(errors)]


def _first_errors(errors: Mapping[int, Sequence[Finding]]) -> list[Finding]:
    """Choose the rank to blame: the head's choice, unless a worker that it could not hear knows better."""
    failed = [rank for rank in errors if errors[rank]]
    first = min(failed, key=lambda rank: all(each.code in _ECHOES for each in errors[rank]), default=None)
    return [] if first is None else [blame(first, finding) for finding in errors[first]]


def blame(rank: int, finding: Finding) -> Finding:
    if _BLAMED.match(finding.message) or finding.code in ("peer-lost", "peer-missing", "gave-up"):
        return finding
    return replace(finding, message=f"rank {rank}: {finding.message}")


def stop_on(node: Node, name: str, state: Path) -> bool:
    """Stop a recipe's rank on a node, and return whether there was anything to stop. The logs stay."""
    script = f"set -e; ids=$({list_containers(name, state)})\n"
    script += 'if [ -n "$ids" ]; then docker stop $ids; docker rm --volumes $ids; fi'
    return bool(node.run(script).strip())


def stop_workers(name: str, only: Collection[str] | None = None) -> tuple[bool, list[Finding]]:
    """Stop the workers. Returns whether any ran, and why some could not be stopped: those are remembered."""
    if (record := read_cluster_record(name)) is None:
        return False, []
    members = [member for member in record.unstopped if only is None or member.address in only]
    results = on_each(lambda member: stop_on(member.node, name, member.state), members)
    done = [member for member, result in zip(members, results, strict=True) if isinstance(result, bool)]
    if done and read_cluster_record(name) == record:  # not if a new start has replaced it meanwhile
        workers = tuple(
            each.model_copy(update={"stopped": True}) if each in done else each for each in record.workers
        )
        strays = tuple(member for member in record.strays if member not in done)
        write_cluster_record(name, record.model_copy(update={"workers": workers, "strays": strays}))
    later = f"Its rank of {name} may still run: repeat `sparkserve stop {name}` once it is back."
    return True in results, [replace(found, fix=f"{found.fix} {later}") for found in refusals(results)]


def stop_everywhere(name: str) -> tuple[bool, list[Finding]]:
    """Stop all ranks at once, so that no rank takes another's leaving for a failure."""

    def stop_head(name: str) -> tuple[bool, list[Finding]]:
        return servers.stop(servers.look_up(name)), []

    results = on_each(lambda stop: stop(name), (stop_head, stop_workers))
    outcomes = [result for result in results if not isinstance(result, Refusal)]
    problems = [*refusals(results), *(problem for _, found in outcomes for problem in found)]
    return any(stopped for stopped, _ in outcomes), problems


# Earlier names.
roster_of = cluster_of
