"""Find the nodes at the other ends of the RDMA cables, with one multicast ping on each link and no sweep."""

import hmac
import re
import shlex
import tempfile
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Address
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error, refuse, warning
from sparkserve.host.cluster import links
from sparkserve.host.cluster.links import Interface, Links
from sparkserve.host.cluster.ssh import Node, client_settings, on_each, section, sections
from sparkserve.host.cluster.topology import Topology, cable_order, derive

MAX_NEIGHBOURS = 32

_HASHED = re.compile(r"\|1\|([A-Za-z0-9+/]{27}=)\|([A-Za-z0-9+/]{27}=)")
_HERE = Node("this machine", "localhost", local=True)


@dataclass(frozen=True)
class Neighbour:
    interface: str
    link_local: str
    """Empty on a link without IPv6."""
    ipv4: str | None
    """Known only if the two have talked over IPv4."""

    @property
    def address(self) -> str:
        return self.link_local or self.ipv4 or ""


@dataclass(frozen=True)
class Proposal:
    nodes: tuple[str, ...]
    """This machine first."""
    topology: Topology
    findings: tuple[Finding, ...]


def propose(user: str | None = None) -> Proposal:
    own = _links_of(_HERE)
    if not _active(own):
        found = ", ".join(device.name for device in own.devices)
        message = (
            f"no RDMA link of this machine is up: {found}" if found else "this machine has no RDMA device"
        )
        raise refuse("link-down", message, "Connect the QSFP cables, or list the nodes with -n HEAD,WORKER.")
    findings: list[Finding] = []
    with tempfile.TemporaryDirectory() as folder:
        peers = _explore(own, user, _trusting_options(Path(folder)), findings)
    if not peers:
        message = f"no node that SSH can enter answers on {', '.join(_active(own))}"
        fix = (
            "Check that the other nodes are on, or list them with -n HEAD,WORKER. On links without IPv6 "
            "link-local addresses, a node is found once you have entered it with `ssh` at its address there."
        )
        raise Refusal(*findings, error("no-neighbours", message, fix))
    machines = {str(number): each for number, each in enumerate([own, *peers])}
    ordered = [machines[key] for key in cable_order(machines)]
    names = _names(ordered, user, findings)
    topology = derive(dict(zip(names, ordered, strict=True)), rdma=True)
    # The list is worth keeping even while a link needs mending.
    findings += [replace(finding, level="warning") for finding in topology.findings]
    return Proposal(tuple(names), topology, tuple(findings))


def _links_of(node: Node) -> Links:
    return replace(links.parse_links(sections(node.run(links.script()))), connection=None)


def _active(own: Links) -> list[str]:
    return [device.interface for device in own.devices if device.active and device.interface]


def _link_addresses(machines: Sequence[Links]) -> set[str]:
    """What tells machines apart: each RDMA link's link-local addresses, or else its IPv4 ones."""
    fast = (each.interfaces[name] for each in machines for name in _active(each) if name in each.interfaces)
    return {address for link in fast for address in link.link_local or (str(a.ip) for a in link.addresses)}


def _explore(own: Links, user: str | None, options: tuple[str, ...], findings: list[Finding]) -> list[Links]:
    """The neighbours, and in a ring theirs, which are entered through them."""
    machines = [own]
    tried: set[str] = set()
    waiting = [(_HERE, own)]
    while waiting and len(machines) <= MAX_NEIGHBOURS:
        via, at = waiting.pop(0)
        known = tried.union(_link_addresses(machines), *(each.addresses for each in machines))
        neighbours = [each for each in neighbours_of(via, at) if each.address not in known]
        tried |= {each.address for each in neighbours}
        if len(neighbours) > MAX_NEIGHBOURS:
            message = f"{len(neighbours)} machines answer on the RDMA links of {via.address}"
            raise refuse("too-many-neighbours", message, "Choose yours with -n HEAD,WORKER or CLUSTER_NODES.")
        nodes = [_way_to(each, via, user, options) for each in neighbours]
        for node, found in zip(nodes, on_each(_links_of, nodes), strict=True):
            if isinstance(found, Refusal):
                cause = found.findings[0]
                findings.append(warning(cause.code, f"a neighbour is left out: {cause.message}", cause.fix))
            elif not _link_addresses([found]) & _link_addresses(
                machines
            ):  # a Spark answers on both twins of a port
                machines.append(found)
                if _leads_further(found, own):
                    waiting.append((node, found))
    return machines[1:]


def _leads_further(peer: Links, own: Links) -> bool:
    """Whether it has a link that is not one of ours."""
    ours = {address.network for each in own.interfaces.values() for address in each.addresses}
    theirs = (peer.interfaces[name].addresses for name in _active(peer) if name in peer.interfaces)
    return any(addresses and not ours & {each.network for each in addresses} for addresses in theirs)


def neighbours_of(node: Node, own: Links) -> list[Neighbour]:
    interfaces = _active(own)
    # With a pause longer than its deadline, ping sends one packet and then listens to every answer.
    pings = [f"ping -6 -n -i 5 -w 2 {shlex.quote(f'ff02::1%{name}')} 2>/dev/null &" for name in interfaces]
    missing = "command -v ping >/dev/null || { echo 'ping is not installed' >&2; exit 1; }"
    script = [missing, section("answers"), *pings, "wait", section("table"), "ip neighbour show"]
    output = sections(node.run("\n".join(script)))
    found = list(parse_neighbours(output, interfaces))
    mine = _link_addresses([own])
    for link in (own.interfaces[name] for name in interfaces if name in own.interfaces):
        if not any(each.interface == link.name and each.link_local not in mine for each in found):
            found += ipv4_neighbours(link, output["table"], [entry[0] for entry in _known_hosts()])
    return found


def ipv4_neighbours(link: Interface, table: str, known_hosts: Sequence[str]) -> list[Neighbour]:
    """The addresses in the link's subnets that the neighbour table or known_hosts holds. Sends nothing."""
    seen = set(re.findall(rf"^(\S+) dev {re.escape(link.name)} lladdr", table, re.MULTILINE))
    seen.update(name for names in known_hosts for name in names.split(","))
    hashed = {(b64decode(found[1]), b64decode(found[2])) for found in map(_HASHED.fullmatch, seen) if found}
    addresses = {name for name in seen if _is_in(name, link)}
    for network in (each.network for each in link.addresses if each.network.num_addresses <= 256):
        for host in map(str, network.hosts()):
            if any(hmac.digest(salt, host.encode(), "sha1") == digest for salt, digest in hashed):
                addresses.add(host)
    others = addresses - {str(each.ip) for each in link.addresses}
    return [Neighbour(link.name, "", address) for address in sorted(others)]


def _is_in(name: str, link: Interface) -> bool:
    try:
        return any(IPv4Address(name) in each.network for each in link.addresses)
    except ValueError:
        return False


def parse_neighbours(output: Mapping[str, str], interfaces: Sequence[str]) -> Iterator[Neighbour]:
    table = re.findall(r"^(\S+) dev (\S+) lladdr (\S+)", output["table"], re.MULTILINE)
    ipv4 = {(name, mac): address for address, name, mac in table if ":" not in address}
    macs = {(address, name): mac for address, name, mac in table if address.startswith("fe80:")}
    # One that knows our hardware address already answers without entering our table.
    answered = re.findall(r"from (fe80:[\da-f:]+)%(\S+): ", output["answers"])
    for address, name in sorted({*macs, *answered}):
        if name in interfaces:
            yield Neighbour(name, address, ipv4.get((name, macs.get((address, name)))))


def _way_to(neighbour: Neighbour, via: Node, user: str | None, options: tuple[str, ...]) -> Node:
    host = f"{neighbour.link_local}%{neighbour.interface}" if neighbour.link_local else neighbour.address
    address = f"{neighbour.ipv4} ({host})" if neighbour.ipv4 and neighbour.link_local else host
    if via.local:
        return Node(address, host, user, options=options)
    jump = shlex.join(via.ssh("-W", f"[{host}]:PORT")).replace("%", "%%").replace("]:PORT", "]:%p", 1)
    return Node(f"{address} behind {via.address}", host, user, options=(*options, f"-oProxyCommand={jump}"))


def _known_hosts() -> Iterator[list[str]]:
    """The words of each entry in this user's known_hosts files."""
    settings = client_settings("localhost")
    names = f"{settings.get('userknownhostsfile', '')} {settings.get('globalknownhostsfile', '')}"
    for name in names.split():
        if (file := Path(name).expanduser()).is_file():
            yield from filter(None, map(str.split, file.read_text(errors="replace").splitlines()))


def _trusting_options(folder: Path) -> tuple[str, ...]:
    """known_hosts rarely holds a link-local address, so accept a key that it holds under any name."""
    keys = []
    for entry in _known_hosts():
        match entry:
            case ["@revoked", _, kind, key, *_]:
                keys.append(f"@revoked * {kind} {key}\n")
            case [hosts, kind, key, *_] if not hosts.startswith(("#", "@")):
                keys.append(f"* {kind} {key}\n")
    (known := folder / "known_hosts").write_text("".join(keys))
    return (f'-oUserKnownHostsFile="{known}"', "-oUpdateHostKeys=no", "-oCheckHostIP=no")


def _names(machines: Sequence[Links], user: str | None, findings: list[Finding]) -> list[str]:
    """For each machine the first of its addresses that plain `ssh` accepts. The fast links come first."""
    own, *peers = machines
    names = [_candidates(own, peers[0])[0]]
    for peer, chosen in zip(peers, on_each(lambda peer: _name(peer, own, user), peers), strict=True):
        if isinstance(chosen, Refusal):
            findings += [replace(finding, level="warning") for finding in chosen.findings]
            chosen = _login(user, _candidates(peer, own)[0])
        names.append(chosen)
    return names


def _name(peer: Links, own: Links, user: str | None) -> str:
    problems = []
    for name in (_login(user, candidate) for candidate in _candidates(peer, own)):
        try:
            if _link_addresses([_links_of(Node.parse(name))]) == _link_addresses([peer]):
                return name
            problems.append(
                error("node-other", f"{name} leads to another machine", "Give each its own address.")
            )
        except Refusal as refusal:
            problems += refusal.findings
    raise Refusal(problems[0])


def _candidates(machine: Links, other: Links) -> list[str]:
    """The addresses of `machine` that `other` can reach without a router, and last its name."""
    near = {address.network for each in other.interfaces.values() if each.up for address in each.addresses}
    fast = [machine.interfaces[name] for name in _active(machine) if name in machine.interfaces]
    addresses = (
        str(address.ip)
        for each in (*fast, *sorted(machine.interfaces.values(), key=lambda each: each.wireless))
        for address in each.addresses
        if each.up and address.network in near
    )
    named = [machine.hostname] if re.fullmatch(r"\w[\w.-]*", machine.hostname, re.ASCII) else []
    return [*(address for address in dict.fromkeys(addresses) if address not in other.addresses), *named]


def _login(user: str | None, host: str) -> str:
    return f"{user}@{host}" if user else host
