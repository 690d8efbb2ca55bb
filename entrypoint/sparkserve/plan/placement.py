"""Which machines take part, and each one's place in the command."""

from collections.abc import Mapping, Sequence

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, warning
from sparkserve.engines.known import engine_of
from sparkserve.engines.sglang import SGLANG
from sparkserve.plan.launch import Launch, NodePlan, with_flag
from sparkserve.settings.general import Settings

_COLLECTIVE_TIMEOUT = "--distributed-timeout-seconds"
_UNUSED = {
    "COPY_HOSTS": "Images and weights go to the nodes that take part.",
    "CLUSTER_LINKS": "Each node's links are read from its hardware.",
}


def _host(node: str) -> str:
    return node.rpartition("@")[2].partition(":")[0]


def listed_nodes(settings: Settings, given: Mapping[str, Entry]) -> tuple[list[str], list[Finding]]:
    """The nodes of CLUSTER_NODES, head first. As in eugr's launcher, LOCAL_IP names this machine."""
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
    engine, nodes = engine_of(argv), []
    for rank, address in enumerate(addresses):
        flags = engine.rank_flags(rank, len(addresses), head, settings.MASTER_PORT)
        # SGLang's workers answer health checks, which are nobody else's business.
        own = with_flag(argv, "--host", "127.0.0.1") if rank and engine is SGLANG else argv
        nodes.append(NodePlan(rank, address, (*own, *flags), envs[rank]))
    return tuple(nodes)


# NCCL_IB_GID_INDEX stays unset: it differs by device and drifts, and NCCL finds it by family and version.
# So does NCCL_NET, so that a failed RDMA link ends in a loud warning and a slow server.
_GPU_CLUSTER = {
    "NCCL_IB_DISABLE": "0",
    "NCCL_IB_ADDR_FAMILY": "AF_INET",
    "NCCL_IB_ROCE_VERSION_NUM": "2",
    "NCCL_CROSS_NIC": "1",
    "NCCL_IGNORE_CPU_AFFINITY": "1",
    "NCCL_CUMEM_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    # The supervisor reads this log to see whether NCCL really uses RDMA.
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET",
}


def cluster_env(settings: Settings, device: str) -> dict[str, str]:
    """A cluster's default variables. Each node's derived ones, the recipe's and the user's are stronger."""
    env = dict(_GPU_CLUSTER) if device == "gpu" else {}
    if settings.ETH_IF:
        env.update(NCCL_SOCKET_IFNAME=settings.ETH_IF, GLOO_SOCKET_IFNAME=settings.ETH_IF)
    if settings.IB_IF:
        env["NCCL_IB_HCA"] = settings.IB_IF
    return env


def with_patience(argv: tuple[str, ...]) -> tuple[str, ...]:
    """Have NCCL wait for a rank that compiles as long as vLLM does, unless the command says how long."""
    return argv if _COLLECTIVE_TIMEOUT in argv else (*argv, _COLLECTIVE_TIMEOUT, "1800")


def uses_rdma(launch: Launch) -> bool:
    """Whether NCCL should use RDMA: not on CPUs, nor where the user has told it to use sockets."""
    env = launch.nodes[0].env
    sockets = env.get("NCCL_IB_DISABLE", "0") != "0" or env.get("NCCL_NET", "").lower() == "socket"
    return launch.recipe.device == "gpu" and not sockets
