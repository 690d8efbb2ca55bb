"""Which machines take part, and each one's place in the command."""

from collections.abc import Mapping, Sequence

from sparkserve.plan.entries import Entry
from sparkserve.plan.findings import Finding, warning
from sparkserve.plan.launch import NodePlan
from sparkserve.plan.network import cluster_env
from sparkserve.plan.settings import Settings

_UNUSED = {
    "COPY_HOSTS": "Images and weights go to the nodes that take part.",
    "CLUSTER_LINKS": "Each node's links are read from its hardware.",
}


def _host(node: str) -> str:
    return node.rpartition("@")[2].partition(":")[0]


def listed_nodes(settings: Settings, given: Mapping[str, Entry]) -> tuple[list[str], list[Finding]]:
    """Head first. As in eugr's launcher, LOCAL_IP says which of them this machine is."""
    nodes = settings.CLUSTER_NODES.split(",") if settings.CLUSTER_NODES else []
    if len(nodes) < 2:
        return nodes, []
    findings = [
        warning("unused-setting", f"{given[name]} has no effect here", fix)
        for name, fix in _UNUSED.items()
        if name in given
    ]
    if settings.LOCAL_IP and settings.LOCAL_IP not in map(_host, nodes):
        message = f"{given['LOCAL_IP']} is not among the nodes, so {nodes[0]} is the head"
        findings.append(warning("unused-setting", message, "List this machine first, or correct LOCAL_IP."))
    return sorted(nodes, key=lambda node: _host(node) != settings.LOCAL_IP), findings


def place(
    addresses: Sequence[str],
    argv: tuple[str, ...],
    env: Mapping[str, str],
    settings: Settings,
    device: str,
    node_env: Mapping[str, Mapping[str, str]],
) -> tuple[NodePlan, ...]:
    if len(addresses) == 1:
        return (NodePlan(0, addresses[0], argv, env),)
    common = cluster_env(settings, device)
    envs = [{**common, **node_env.get(address, {}), **env} for address in addresses]
    head = envs[0].get("VLLM_HOST_IP") or _host(addresses[0])
    nodes = []
    for rank, address in enumerate(addresses):
        flags = ["--nnodes", str(len(addresses)), "--node-rank", str(rank), "--master-addr", head]
        flags += ["--master-port", str(settings.MASTER_PORT), *(["--headless"] if rank else [])]
        nodes.append(NodePlan(rank, address, (*argv, *flags), envs[rank]))
    return tuple(nodes)
