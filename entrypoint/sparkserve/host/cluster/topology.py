"""From every node's links to the layout of the cables, and to each node's NCCL and Gloo variables.

Two interfaces count as joined when both are up and their addresses lie in one subnet.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv4Network
from itertools import combinations
from typing import Literal

from sparkserve.base.findings import Finding, error, has_errors, warning
from sparkserve.base.paths import shipped
from sparkserve.host.cluster.links import Device, Interface, Links

Layout = Literal["pair", "switch", "mesh", "ring", "sockets"]
Graph = Mapping[str, Collection[str]]

# Each neighbour is behind another port, so NCCL must pick a device by subnet and must not bond them.
_SWITCHLESS = {"NCCL_IB_SUBNET_AWARE_ROUTING": "1", "NCCL_IB_MERGE_NICS": "0", "NCCL_NET_PLUGIN": "none"}
_LAYOUT_ENV = {"mesh": _SWITCHLESS, "ring": _SWITCHLESS | {"NCCL_ALGO": "Ring"}}
_CABLE = (
    "Check the cables, and give both ends of each an IPv4 address in one subnet "
    f"({shipped('docs/cluster.md')})."
)


@dataclass(frozen=True)
class End:
    """One node's place in a subnet."""

    node: str
    interface: Interface
    address: IPv4Interface
    device: Device | None = None

    def __str__(self) -> str:
        return f"{self.interface.name} of {self.node}"


Subnets = dict[IPv4Network, list[End]]


@dataclass(frozen=True)
class Topology:
    layout: Layout | None
    """None when the links cannot carry a server; `findings` then says why."""
    env: Mapping[str, Mapping[str, str]]
    """By node."""
    findings: tuple[Finding, ...]


def derive(
    nodes: Mapping[str, Links], *, rdma: bool, eth_if: str | None = None, ib_if: str | None = None
) -> Topology:
    """`nodes` is in rank order. The overrides are lists, of which each node takes the names that it has."""
    findings: list[Finding] = []
    layout: Layout | None = "sockets"
    fabric: Subnets = {}
    if rdma:
        findings += check_devices(nodes, ib_if)
        layout, fabric = (None, {}) if has_errors(findings) else _fabric(nodes, _names(ib_if), findings)
    if layout is None:
        return Topology(None, {}, tuple(findings))
    sockets = _named_ends(nodes, _names(eth_if), findings) if eth_if else _sockets(nodes, fabric, findings)
    for ends in (*fabric.values(), *_by_subnet(sockets).values()):
        findings += _check_subnet(ends)
    findings += [
        warning(
            "link-wireless", f"the ranks will meet over Wi-Fi, on {end}", "Connect a cable, or set ETH_IF."
        )
        for end in sockets
        if end.interface.wireless
    ]
    unique = tuple(dict.fromkeys(findings))
    if has_errors(unique):
        return Topology(None, {}, unique)
    return Topology(layout, {end.node: _env(end, nodes[end.node], layout, fabric) for end in sockets}, unique)


def _env(socket: End, links: Links, layout: Layout, fabric: Subnets) -> dict[str, str]:
    env = {
        "VLLM_HOST_IP": str(socket.address.ip),
        "GLOO_SOCKET_IFNAME": socket.interface.name,
        "NCCL_SOCKET_IFNAME": _nccl_list([socket.interface.name], links.interfaces),
    }
    if fabric:
        used = [end.device for ends in fabric.values() for end in ends if end.node == socket.node]
        names = [device.name for device in links.devices if device in used]
        env["NCCL_IB_HCA"] = _nccl_list(names, [device.name for device in links.devices])
    return env | _LAYOUT_ENV.get(layout, {})


def _nccl_list(names: Sequence[str], present: Iterable[str]) -> str:
    """NCCL takes each name as a prefix, unless the list begins with `=`."""
    ambiguous = any(other not in names and other.startswith(tuple(names)) for other in present)
    return ("=" if ambiguous else "") + ",".join(names)


def _names(setting: str | None) -> list[str]:
    """In NCCL's spelling too, such as `=mlx5_0:1`."""
    return [name.strip().partition(":")[0] for name in setting.lstrip("=").split(",")] if setting else []


def _by_subnet(ends: Iterable[End]) -> Subnets:
    subnets: Subnets = defaultdict(list)
    for end in ends:
        subnets[end.address.network].append(end)
    return dict(subnets)


def _members(ends: Iterable[End]) -> set[str]:
    return {end.node for end in ends}


def _rdma_ends(node: str, links: Links, wanted: Collection[str] = ()) -> Iterator[End]:
    for device in links.devices:
        interface = links.interfaces.get(device.interface or "")
        if device.active and interface and (not wanted or device.name in wanted):
            yield from (End(node, interface, address, device) for address in interface.addresses)


def _shared_subnets(nodes: Mapping[str, Links], wanted: Collection[str] = ()) -> Subnets:
    ends = (end for node, links in nodes.items() for end in _rdma_ends(node, links, wanted))
    return {subnet: ends for subnet, ends in _by_subnet(ends).items() if len(_members(ends)) > 1}


def _graph(nodes: Iterable[str], subnets: Subnets) -> Graph:
    joined = {frozenset(pair) for ends in subnets.values() for pair in combinations(_members(ends), 2)}
    names = list(nodes)
    return {node: [other for other in names if {node, other} in joined] for node in names}


def _ring_order(graph: Graph) -> list[str] | None:
    """The nodes as the cables join them, from the head on. None unless they form one ring."""
    if any(len(neighbours) != 2 for neighbours in graph.values()):
        return None
    order = [next(iter(graph))]
    while following := next((node for node in graph[order[-1]] if node not in order), None):
        order.append(following)
    return order if len(order) == len(graph) else None


def cable_order(nodes: Mapping[str, Links]) -> list[str]:
    """The order to list the nodes in: around the ring, if they form one."""
    return _ring_order(_graph(nodes, _shared_subnets(nodes))) or list(nodes)


def _fabric(
    nodes: Mapping[str, Links], wanted: Collection[str], findings: list[Finding]
) -> tuple[Layout | None, Subnets]:
    subnets = _shared_subnets(nodes, wanted)
    common = {subnet: ends for subnet, ends in subnets.items() if len(_members(ends)) == len(nodes)}
    if common:
        return "pair" if len(nodes) == 2 else "switch", common
    graph = _graph(nodes, subnets)
    if all(len(neighbours) == len(nodes) - 1 for neighbours in graph.values()):
        return "mesh", subnets
    if (order := _ring_order(graph)) is None:
        held = "; ".join(
            f"{node} has {', '.join(str(end.address) for end in _rdma_ends(node, links, wanted))}"
            for node, links in nodes.items()
        )
        findings.append(
            error("link-missing", f"the RDMA links form no pair, switch, mesh or ring: {held}", _CABLE)
        )
    elif order != list(nodes):
        message = "the nodes form a ring, but are not listed in the order of its cables"
        findings.append(error("ring-order", message, f"Write CLUSTER_NODES={','.join(order)}"))
    else:
        return "ring", subnets
    return None, {}


def check_devices(nodes: Mapping[str, Links], ib_if: str | None) -> list[Finding]:
    """What can be said of each node's RDMA links without the others."""
    return [found for node, links in nodes.items() for found in _check_devices(node, links, _names(ib_if))]


def _check_devices(node: str, links: Links, wanted: Collection[str]) -> Iterator[Finding]:
    sockets = "To do without RDMA, much more slowly, set NCCL_IB_DISABLE=1."
    devices = [device for device in links.devices if not wanted or device.name in wanted]
    down = ", ".join(device.name for device in devices if not device.active)
    addressed = {end.device for end in _rdma_ends(node, links, wanted)}
    if not links.devices:
        fix = f"A Spark shows its ConnectX-7 in /sys/class/infiniband; check its cable and driver. {sockets}"
        yield error("rdma-missing", f"{node} has no RDMA device", fix)
    elif not devices:
        present = ", ".join(device.name for device in links.devices)
        message = f"{node} has none of the devices in IB_IF ({', '.join(wanted)}); it has {present}"
        yield error("unknown-interface", message, "Add its own to that list, or remove IB_IF.")
    elif not any(device.active for device in devices):
        yield error("link-down", f"no RDMA link of {node} is up: {down}", f"Check its QSFP cable. {sockets}")
    else:
        for device in devices:
            if device.active and device not in addressed:
                effect = "so NCCL leaves it out and loses its bandwidth" if addressed else "which RoCE needs"
                message = f"{device.interface or device.name} of {node} has no IPv4 address, {effect}"
                yield (warning if addressed else error)("link-unaddressed", message, _CABLE)


def _check_subnet(ends: Sequence[End]) -> Iterator[Finding]:
    if len({end.interface.mtu for end in ends}) > 1:
        sizes = ", ".join(f"{end.interface.mtu} on {end}" for end in ends)
        low, high = min(ends, key=lambda end: end.interface.mtu), max(end.interface.mtu for end in ends)
        command = f"sudo ip link set {low.interface.name} mtu {high}"
        fix = f"Make them equal: on {low.node}, run `{command}`, and put the same in its netplan file."
        yield error("mtu-mismatch", f"the ends of one link have different MTUs: {sizes}", fix)
    for one, other in combinations(ends, 2):
        if one.node != other.node and one.address.ip == other.address.ip:
            message = f"{one} and {other} both have the address {one.address.ip}"
            yield error("same-address", message, "List each machine once, and give each its own address.")
        elif one.node == other.node and one.interface != other.interface:
            message = f"{one.interface.name} and {other} are both in {one.address.network}"
            yield warning("same-subnet", message, "Give each its own subnet, or replies may take the other.")
    for end in ends:
        if end.device and end.address.ip not in end.device.gids:
            yield error(
                "gid-missing",
                f"{end.device.name} of {end.node} has no RoCE v2 GID for {end.address.ip}",
                f"Take {end.interface.name} down and up again there, or reboot that node.",
            )


def _ends(node: str, links: Links) -> list[End]:
    return [
        End(node, each, address)
        for each in links.interfaces.values()
        if each.up
        for address in each.addresses
    ]


def _one_each(ends: Iterable[End]) -> list[End]:
    chosen: dict[str, End] = {}
    for end in ends:
        chosen.setdefault(end.node, end)
    return list(chosen.values())


def _named_ends(nodes: Mapping[str, Links], names: Sequence[str], findings: list[Finding]) -> list[End]:
    chosen = []
    for node, links in nodes.items():
        usable = _ends(node, links)
        if named := [end for name in names for end in usable if end.interface.name == name]:
            chosen.append(named[0])
        else:
            others = ", ".join(dict.fromkeys(end.interface.name for end in usable)) or "none"
            message = f"ETH_IF={','.join(names)} names no interface of {node} that is up and has an address"
            fix = f"Add one of its own to that list ({others}), or remove ETH_IF."
            findings.append(error("unknown-interface", message, fix))
    return chosen


def _sockets(nodes: Mapping[str, Links], fabric: Subnets, findings: list[Finding]) -> list[End]:
    """Where the ranks meet: on the fast link if it joins them all, or else the way that SSH took."""
    everywhere = [end for node, links in nodes.items() for end in _ends(node, links)]
    others = [
        ends
        for ends in map(_one_each, _by_subnet(everywhere).values())
        if len({end.address.ip for end in ends}) == len(nodes)  # every node has the same docker0
    ]
    choices = [*map(_one_each, fabric.values()), _ssh_ends(nodes), *others]
    whole = [ends for ends in choices if len(ends) == len(nodes)]
    if not whole:
        message = "the nodes have no network in common on which their ranks could meet"
        fix = "Connect each to one LAN (a Spark's 10 GbE port), or name a routed interface with ETH_IF."
        findings.append(error("link-missing", message, fix))
        return []
    return min(whole, key=lambda ends: any(end.interface.wireless for end in ends))


def _ssh_ends(nodes: Mapping[str, Links]) -> list[End]:
    head, *workers = nodes
    paths = {node: path for node in workers if (path := nodes[node].connection)}
    sources = {source for source, _ in paths.values()}
    if len(sources) != 1:
        return []
    addresses = {head: sources.pop()} | {node: own for node, (_, own) in paths.items()}
    return _one_each(
        end
        for node, own in addresses.items()
        for end in _ends(node, nodes[node])
        if str(end.address.ip) == own
    )
