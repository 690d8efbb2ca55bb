"""One node's network interfaces and RDMA devices, as `links.sh` reports them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from ipaddress import IPv4Address, IPv4Interface, IPv6Address


@dataclass(frozen=True)
class Interface:
    name: str
    up: bool
    mtu: int
    mac: str | None
    wireless: bool
    addresses: tuple[IPv4Interface, ...]
    link_local: tuple[str, ...]
    """Its IPv6 addresses in fe80::/10."""


@dataclass(frozen=True)
class Device:
    """An RDMA device. A Spark has two for each QSFP port."""

    name: str
    interface: str | None
    active: bool
    gids: frozenset[IPv4Address]
    """The addresses for which it has a RoCE v2 GID."""


@dataclass(frozen=True)
class Links:
    hostname: str
    interfaces: Mapping[str, Interface]
    """Without the loopback."""
    devices: tuple[Device, ...]
    connection: tuple[str, str] | None
    """The two addresses of the SSH connection that asked: the client's, then this node's."""

    @property
    def addresses(self) -> set[str]:
        return {str(address.ip) for each in self.interfaces.values() for address in each.addresses}


def script() -> str:
    return files("sparkserve.host.cluster").joinpath("links.sh").read_text(encoding="utf-8")


def parse_links(sections: Mapping[str, str]) -> Links:
    connection = sections["connection"].split()
    return Links(
        hostname=sections["hostname"],
        interfaces={interface.name: interface for interface in _interfaces(sections)},
        # On a Spark this puts `rocep1...` before its twin `roceP2...`, which often has no address.
        devices=tuple(sorted(_devices(sections["rdma"]), key=lambda device: device.name.lower())),
        connection=(connection[0], connection[2]) if len(connection) == 4 else None,
    )


def _interfaces(sections: Mapping[str, str]) -> Iterator[Interface]:
    addresses = re.findall(r"^\d+: (\S+) +(inet6?) ([\da-f.:/]+)", sections["addresses"], re.MULTILINE)
    pattern = r"^\d+: ([^\s@]+?)(?:@\S+)?: <(\S*)> mtu (\d+)(.*)"
    for name, flags, mtu, rest in re.findall(pattern, sections["interfaces"], re.MULTILINE):
        if "LOOPBACK" in flags.split(","):
            continue
        own = [(family, text) for owner, family, text in addresses if owner == name]
        mac = re.search(r"link/ether (\S+)", rest)
        yield Interface(
            name,
            up={"UP", "LOWER_UP"} <= set(flags.split(",")),
            mtu=int(mtu),
            mac=mac[1] if mac else None,
            wireless=name in sections["wireless"].split(),
            addresses=tuple(IPv4Interface(text) for family, text in own if family == "inet"),
            link_local=tuple(text.partition("/")[0] for _, text in own if text.startswith("fe80:")),
        )


def _devices(text: str) -> Iterator[Device]:
    for name, interface, state, gids in re.findall(r"^(\S+) (\S+) (\S*)(.*)", text, re.MULTILINE):
        mapped = frozenset(filter(None, (IPv6Address(gid).ipv4_mapped for gid in gids.split())))
        yield Device(name, None if interface == "-" else interface, state == "ACTIVE", mapped)
