"""Look at all nodes at once, change nothing, and report every problem together."""

import shlex
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_address
from math import prod
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.base.paths import state_root
from sparkserve.engines.known import ENGINES
from sparkserve.host import servers
from sparkserve.host.checks import TRIAL_BYTES, beside, needs_of, unwritable_state, with_port_owner
from sparkserve.host.cluster import account, links
from sparkserve.host.cluster.links import Links
from sparkserve.host.cluster.ranks import list_containers
from sparkserve.host.cluster.ssh import Node, client_settings, on_each, refusals, section, sections
from sparkserve.host.cluster.sync import image as images
from sparkserve.host.cluster.sync.files import file_sets_for
from sparkserve.host.cluster.sync.image import StoredImage
from sparkserve.host.cluster.sync.remote import RemoteFiles, conflict, list_remote_files
from sparkserve.host.cluster.topology import Topology, check_devices, derive
from sparkserve.host.compose import Site
from sparkserve.host.doctor.facts import HostFacts
from sparkserve.host.doctor.gather import gather
from sparkserve.host.doctor.judge import judge
from sparkserve.plan.launch import Launch, NodePlan, flag_value
from sparkserve.plan.placement import uses_rdma
from sparkserve.plan.request import Request
from sparkserve.weights.source import hf_home, hub_cache


@dataclass(frozen=True)
class CheckedNode:
    """One node that answered."""

    node: Node
    site: Site
    links: Links
    has_image: bool
    has_old_rank: bool
    stocks: tuple[RemoteFiles, ...]
    """What it holds of each file set that it needs."""
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class ClusterCheck:
    nodes: tuple[CheckedNode, ...]
    topology: Topology
    findings: tuple[Finding, ...]


def check_nodes(
    request: Request, launch: Launch, image: StoredImage | None, *, memory: bool = True
) -> ClusterCheck:
    """Examine every node and derive their topology. `image` is None while the head has yet to build it.

    With `memory` off, the free memory is left for each supervisor to judge.
    """
    results = on_each(partial(check_node, request, launch, image, memory=memory), launch.nodes)
    nodes = tuple(result for result in results if not isinstance(result, Refusal))
    findings = [*refusals(results), *(finding for each in nodes for finding in each.findings)]
    answered, settings = {each.node.address: each.links for each in nodes}, launch.settings
    if len(nodes) == len(launch.nodes):
        topology = derive(answered, rdma=uses_rdma(launch), eth_if=settings.ETH_IF, ib_if=settings.IB_IF)
    else:
        topology = Topology(
            None, {}, tuple(check_devices(answered, settings.IB_IF) if uses_rdma(launch) else ())
        )
    findings += [*topology.findings, *_check_plan(launch, topology)]
    return ClusterCheck(nodes, topology, tuple(dict.fromkeys(findings)))


def check_node(
    request: Request, launch: Launch, image: StoredImage | None, plan: NodePlan, *, memory: bool = True
) -> CheckedNode:
    node = Node.parse(plan.address, local=plan.rank == 0)
    asked = [account.SCRIPT, links.script(), *([images.script(image.tag)] if image and plan.rank else [])]
    answer = sections(node.run("\n".join(asked)))
    found = links.parse_links(answer)
    findings: list[Finding] = []
    theirs = None
    if node.local:
        site = Site(answer["user"], hf_home(launch.host_env), hub_cache(launch.host_env), state_root())
        findings += _check_head(node, found)
    else:
        site = account.site_of(node, answer, request.entries)
        if image and (theirs := images.parse_image(image.tag, answer)):
            findings += images.compare(node, image, theirs)

    remotes = (
        ()
        if node.local
        else tuple(list_remote_files(node, each) for each in file_sets_for(launch, plan, site))
    )
    for remote in remotes:
        if clashes := [
            each for each in remote.unverified if remote.is_protected(each) and not remote.candidate(each)
        ]:
            findings.append(conflict(node, remote.parcel, clashes))

    facts, has_old_rank = _gather(node, launch, site, remotes)
    missing = sum(remote.missing_bytes for remote in remotes)
    needs = replace(needs_of(launch), compose=node.local, disk=missing, rdma=uses_rdma(launch))
    needs = needs if memory else replace(needs, memory_share=None)
    if node.local:
        old = servers.look_up(launch.name) if has_old_rank else None
        needs = beside(old, needs) if old else needs
        findings += map(node.label, _check_master_ports(facts, launch, old))
    else:
        if has_old_rank:  # which could not come back either, once it was stopped
            findings += map(node.label, _check_state_folder(node, site.state / launch.name))
        # An earlier start's rank holds the memory until it is replaced.
        needs = replace(needs, port=None, memory_share=None if has_old_rank else needs.memory_share)
    findings += map(node.label, with_port_owner(judge(facts, needs), launch))
    return CheckedNode(node, site, found, theirs is not None, has_old_rank, remotes, tuple(findings))


def _gather(node: Node, launch: Launch, site: Site, remotes: Sequence[RemoteFiles]) -> tuple[HostFacts, bool]:
    """The doctor's facts, and in the same round trip whether the recipe has a container there."""
    old: list[str] = []

    def run(script: str, timeout: float) -> str:
        ask = f"{section('old')}; {list_containers(launch.name, site.state)} 2>/dev/null"
        output = node.run(f"{ask}\n{script}", timeout)
        old.extend(sections(output)["old"].split())
        return output

    fullest = max(remotes, key=lambda remote: remote.missing_bytes, default=None)
    weights = fullest.parcel.folder if fullest and fullest.missing_bytes else site.hub_cache
    return gather(run, paths=[weights, site.state]), bool(old)


def _check_state_folder(node: Node, folder: Path) -> Iterator[Finding]:
    """Check that a worker's state folder could take the new supervisor's files."""
    where = shlex.quote(str(folder))
    write = f"{{ head -c {TRIAL_BYTES} /dev/urandom >{where}/.trial; }} 2>&1"
    script = f"if [ -d {where} ]; then {write}; rm -f {where}/.trial 2>/dev/null; fi; true"
    if complaint := node.run(script).strip():
        yield unwritable_state(folder, complaint.rpartition(": ")[2])


def _check_head(node: Node, own: Links) -> Iterator[Finding]:
    """Check that the first node is this machine, whose weights, image and state the head uses."""
    if node.host.lower().removesuffix(".local") in (
        own.hostname.lower(),
        own.hostname.lower().partition(".")[0],
    ):
        return
    try:
        found = socket.getaddrinfo(
            client_settings(node.host).get("hostname", node.host), None, socket.AF_INET
        )
    except (OSError, UnicodeError):
        found = []
    if not any(address in own.addresses or ip_address(address).is_loopback for *_, (address, *_) in found):
        yield error(
            "head-elsewhere",
            f"the first node, {node.address}, is not this machine "
            f"({', '.join([own.hostname, *sorted(own.addresses)])})",
            "List this machine first, or run the command on that one.",
        )


def _check_master_ports(facts: HostFacts, launch: Launch, old: servers.Server | None) -> Iterator[Finding]:
    """Check the two ports where the ranks meet: the engine's, and the head's supervisor's."""
    master, engine = launch.settings.MASTER_PORT, ENGINES[launch.recipe.engine]
    taken = {listener.port: listener for listener in facts.listeners}
    free = next(
        port
        for port in (*range(master, 65535), *range(1024, master))
        if not {*engine.ports(port)} & {*taken, launch.port}
    )
    fix = f"Set MASTER_PORT={free}. The port after it is used too."
    if launch.port in engine.ports(master) or max(engine.ports(master)) > 65535:
        yield error(
            "master-port",
            f"MASTER_PORT={master} and the next port must be free beside PORT={launch.port}",
            fix,
        )
    for port in engine.ports(master):
        if (listener := taken.get(port)) and not (old and old.may_hold(port)):
            yield error(
                "master-port", f"port {port}, where the ranks meet, is in use on {listener.address}", fix
            )


def _check_plan(launch: Launch, topology: Topology) -> Iterator[Finding]:
    """Check the settings that hold for all nodes alike, and so override the ones derived for each."""
    head = launch.nodes[0]
    if address := head.env.get("VLLM_HOST_IP"):
        message = f"VLLM_HOST_IP={address} would give every node the same address"
        fix = "Remove it from .env, the shell or the recipe. ETH_IF chooses the interface."
        yield error("same-address", message, fix)
    if index := head.env.get("NCCL_IB_GID_INDEX"):
        message = f"NCCL_IB_GID_INDEX={index} is set, but the right index differs by device and changes"
        yield warning("gid-index", message, "Remove it. NCCL finds the index itself.")
    if launch.recipe.device == "gpu" and not uses_rdma(launch):
        message = "NCCL WILL NOT USE RDMA: it is set to TCP sockets, which makes every token much slower"
        yield warning(
            "nccl-sockets", message, "Cable the QSFP ports, and remove NCCL_IB_DISABLE and NCCL_NET."
        )
    split = prod(int(flag_value(head.argv, f"--{kind}-parallel-size") or 1) for kind in ("pipeline", "data"))
    if topology.layout == "ring" and split > 1:
        message = "a ring carries tensor parallelism only: other kinds join nodes that have no cable"
        yield error(
            "ring-parallelism", message, f"Use TENSOR_PARALLEL_SIZE={len(launch.nodes)}, or a switch."
        )


# Earlier names.
Examined = CheckedNode
Checkup = ClusterCheck
examine = check_node
