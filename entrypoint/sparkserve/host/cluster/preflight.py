"""Look at all nodes at once, change nothing, and report every problem together."""

import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from ipaddress import ip_address
from math import prod

from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.base.paths import state_root
from sparkserve.host.cluster import account, links
from sparkserve.host.cluster.links import Links
from sparkserve.host.cluster.ranks import list_containers
from sparkserve.host.cluster.ssh import Node, client_settings, on_each, refusals, section, sections
from sparkserve.host.cluster.sync import image as images
from sparkserve.host.cluster.sync.files import parcels_for
from sparkserve.host.cluster.sync.image import Image
from sparkserve.host.cluster.sync.remote import RemoteFiles, conflict, take_stock
from sparkserve.host.cluster.topology import Topology, check_devices, derive
from sparkserve.host.compose import Site
from sparkserve.host.doctor.facts import HostFacts
from sparkserve.host.doctor.gather import gather
from sparkserve.host.doctor.judge import judge
from sparkserve.host.launcher import needs_of
from sparkserve.plan.launch import Launch, NodePlan, flag_value
from sparkserve.plan.placement import uses_rdma
from sparkserve.plan.request import Request
from sparkserve.weights.source import hf_home, hub_cache


@dataclass(frozen=True)
class Examined:
    """One node that answered."""

    node: Node
    site: Site
    links: Links
    has_image: bool
    has_old_rank: bool
    stocks: tuple[RemoteFiles, ...]
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Checkup:
    nodes: tuple[Examined, ...]
    topology: Topology
    findings: tuple[Finding, ...]


def check_nodes(request: Request, launch: Launch, image: Image | None) -> Checkup:
    """`image` is None while the head has yet to build it."""
    results = on_each(partial(examine, request, launch, image), launch.nodes)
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
    return Checkup(nodes, topology, tuple(dict.fromkeys(findings)))


def examine(request: Request, launch: Launch, image: Image | None, plan: NodePlan) -> Examined:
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

    stocks = () if node.local else tuple(take_stock(node, each) for each in parcels_for(launch, plan, site))
    for stock in stocks:
        if clashes := [
            each for each in stock.unverified if stock.is_protected(each) and not stock.candidate(each)
        ]:
            findings.append(conflict(node, stock.parcel, clashes))

    facts, has_old_rank = _gather(node, launch, site, stocks)
    missing = sum(stock.missing_bytes for stock in stocks)
    needs = replace(needs_of(launch), compose=node.local, disk=missing, rdma=uses_rdma(launch))
    # An earlier start's rank holds the ports and the memory until it is replaced.
    if has_old_rank:
        needs = replace(needs, memory_share=None)
    if has_old_rank or not node.local:
        needs = replace(needs, port=None)
    else:
        findings += map(node.label, _check_master_ports(facts, launch))
    findings += map(node.label, judge(facts, needs))
    return Examined(node, site, found, theirs is not None, has_old_rank, stocks, tuple(findings))


def _gather(node: Node, launch: Launch, site: Site, stocks: Sequence[RemoteFiles]) -> tuple[HostFacts, bool]:
    """The doctor's facts, and in the same round trip whether the recipe has a container there."""
    old: list[str] = []

    def run(script: str, timeout: float) -> str:
        ask = f"{section('old')}; {list_containers(launch.name, site.state)} 2>/dev/null"
        output = node.run(f"{ask}\n{script}", timeout)
        old.extend(sections(output)["old"].split())
        return output

    fullest = max(stocks, key=lambda stock: stock.missing_bytes, default=None)
    weights = fullest.parcel.folder if fullest and fullest.missing_bytes else site.hub_cache
    return gather(run, paths=[weights, site.state]), bool(old)


def _check_head(node: Node, own: Links) -> Iterator[Finding]:
    """The head's weights, image and state are this machine's."""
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


def _check_master_ports(facts: HostFacts, launch: Launch) -> Iterator[Finding]:
    """vLLM takes the first on every interface, and the head's supervisor takes the next."""
    master = launch.settings.MASTER_PORT
    taken = {listener.port: listener for listener in facts.listeners}
    free = next(
        port
        for port in (*range(master, 65535), *range(1024, master))
        if not {port, port + 1} & {*taken, launch.port}
    )
    fix = f"Set MASTER_PORT={free}. The port after it is used too."
    if launch.port in (master, master + 1) or master == 65535:
        yield error(
            "master-port",
            f"MASTER_PORT={master} and the next port must be free beside PORT={launch.port}",
            fix,
        )
    for port in (master, master + 1):
        if listener := taken.get(port):
            yield error(
                "master-port", f"port {port}, where the ranks meet, is in use on {listener.address}", fix
            )


def _check_plan(launch: Launch, topology: Topology) -> Iterator[Finding]:
    """The recipe and the user set a variable for all nodes alike, over the derived ones."""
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
