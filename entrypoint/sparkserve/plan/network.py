"""The variables of a start on several nodes that need no look at the hardware."""

from sparkserve.plan.launch import Launch
from sparkserve.plan.settings import Settings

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
    """Each node's own derived variables, the recipe's and the user's all go over these."""
    env = dict(_GPU_CLUSTER) if device == "gpu" else {}
    if settings.ETH_IF:
        env.update(NCCL_SOCKET_IFNAME=settings.ETH_IF, GLOO_SOCKET_IFNAME=settings.ETH_IF)
    if settings.IB_IF:
        env["NCCL_IB_HCA"] = settings.IB_IF
    return env


def uses_rdma(launch: Launch) -> bool:
    """False on CPUs, and where the user has told NCCL to use sockets."""
    env = launch.nodes[0].env
    sockets = env.get("NCCL_IB_DISABLE", "0") != "0" or env.get("NCCL_NET", "").lower() == "socket"
    return launch.recipe.device == "gpu" and not sockets
