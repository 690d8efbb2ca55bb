"""`./run-recipe.sh --discover`: propose the nodes at the ends of the RDMA cables, and note them in `.env`."""

import sys
from pathlib import Path

from sparkserve.cli.output import agrees, print_findings, print_table, say
from sparkserve.host.cluster.discovery import Proposal, propose
from sparkserve.settings.envedit import EnvFile

_KEY = "CLUSTER_NODES"


def discover(env_file: Path) -> None:
    """On a terminal it asks before it writes."""
    file = EnvFile(env_file)
    old = file.value(_KEY)
    say("Looking for nodes on the RDMA links.")
    # The account that the workers were listed with is the one to try.
    proposal = propose((old or "").rpartition(",")[2].strip().rpartition("@")[0] or None)
    print_findings(proposal.findings)
    _show(proposal)
    nodes = ",".join(proposal.nodes)
    print(f"{_KEY}={nodes}", flush=True)
    if nodes == old:
        say(f"{env_file} says that already.")
    elif _agreed(f"Write that to {env_file}{f', in place of {old}' if old else ''}?"):
        EnvFile(env_file).write(_KEY, nodes)
        say(f"Wrote {_KEY} to {env_file}{f'; it was {old}' if old else ''}.")
    else:
        say(f"{env_file} is unchanged.")


def _show(proposal: Proposal) -> None:
    if not proposal.topology.layout:
        return
    say(f"Found a {proposal.topology.layout} of {len(proposal.nodes)} nodes.")
    envs = proposal.topology.env
    rows = [
        (str(rank), node, envs[node]["GLOO_SOCKET_IFNAME"], envs[node]["NCCL_IB_HCA"])
        for rank, node in enumerate(proposal.nodes)
    ]
    print_table(("Rank", "Node", "Sockets", "RDMA devices"), rows)


def _agreed(question: str) -> bool:
    return not sys.stdin.isatty() or agrees(question, default=True)
