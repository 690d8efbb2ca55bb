"""Each node's free memory, beside the floor at which its guard stops the engine."""

from dataclasses import dataclass

from sparkserve.base.findings import Finding, Refusal
from sparkserve.container.supervisor.memory import host_memory
from sparkserve.host.cluster.ranks import cluster_of
from sparkserve.host.cluster.ssh import on_each, refusals
from sparkserve.host.servers import Server

_SSH_PATIENCE = 15


@dataclass(frozen=True)
class NodeMemory:
    address: str
    available_bytes: int
    total_bytes: int
    floor_bytes: int | None
    """None where the supervisor has not said. 0 means that the guard is off."""


def floor_of(server: Server) -> int | None:
    """Return the guard's floor in bytes, which is the same on each of a server's nodes."""
    mib = server.state.memory_floor_mib if server.state else None
    return None if mib is None else mib << 20


def memory_of(server: Server) -> tuple[list[NodeMemory], list[Finding]]:
    """Measure the nodes of a server, and say why any could not be asked."""
    try:
        cluster = cluster_of(server)
    except Refusal as refusal:
        return [], list(refusal.findings)
    workers, floor = cluster.workers if cluster else (), floor_of(server)
    pages = on_each(lambda worker: worker.node.run("cat /proc/meminfo", _SSH_PATIENCE), workers)
    nodes = [NodeMemory(cluster.head if cluster else "localhost", *host_memory(), floor)]
    nodes += [
        NodeMemory(worker.address, *host_memory(page), floor)
        for worker, page in zip(workers, pages, strict=True)
        if isinstance(page, str)
    ]
    return nodes, refusals(pages)
