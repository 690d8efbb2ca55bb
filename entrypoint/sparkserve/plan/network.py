"""The variables of a start on several nodes that need no look at the hardware."""

from sparkserve.plan.settings import Settings

_GPU_CLUSTER = {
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
