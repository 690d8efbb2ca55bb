"""The sysfs trees and `ip` output of cabled Sparks.

They are not recordings: no DGX Spark was at hand. They are written from the names, states and GID tables that
owners have published, in the kernel's and iproute2's formats.
"""

from dataclasses import dataclass, field
from ipaddress import IPv4Interface
from pathlib import Path

# Each QSFP port has two RDMA devices, each with an interface.
SPARK_PORTS = (
    (("rocep1s0f0", "enp1s0f0np0"), ("roceP2p1s0f0", "enP2p1s0f0np0")),
    (("rocep1s0f1", "enp1s0f1np1"), ("roceP2p1s0f1", "enP2p1s0f1np1")),
)
RENAMED_PORTS = ((("mlx5_0", "fast0"), ("mlx5_2", "fast2")), (("mlx5_1", "fast1"), ("mlx5_10", "fast10")))


@dataclass
class Nic:
    name: str
    device: str | None = None
    address: str | None = None
    up: bool = False
    mtu: int = 1500
    gid_index: int | None = 3
    wireless: bool = False


@dataclass
class Spark:
    number: int
    ports: tuple = SPARK_PORTS
    lan: str = "enP7s7"
    nics: dict = field(default_factory=dict)

    def __post_init__(self):
        self.nics = {name: Nic(name, device) for port in self.ports for device, name in port}
        # Every address is in the loopback range, so that a mistake could reach nothing else.
        self.nics[self.lan] = Nic(self.lan, address=f"127.50.0.{self.number}/24", up=True)
        self.nics["docker0"] = Nic("docker0", address="127.17.0.1/16", up=True)

    def port(self, index):
        return [self.nics[name] for _, name in self.ports[index]]

    def plug(self, port, subnet):
        for twin, nic in enumerate(self.port(port)):
            nic.address, nic.up, nic.mtu = f"127.{subnet}.{twin}.{self.number}/24", True, 9000
        return self

    def write(self, folder):
        """Makes `folder/sys`, and `folder/bin/ip`."""
        write_sysfs(folder / "sys", self.nics.values())
        links = ["1: lo: <LOOPBACK,UP,LOWER_UP> mtu 65536 qdisc noqueue state UNKNOWN\\    link/loopback"]
        addresses = ["1: lo    inet 127.0.0.1/8 scope host lo\\       valid_lft forever"]
        for index, nic in enumerate(self.nics.values(), 2):
            flags = "BROADCAST,MULTICAST,UP,LOWER_UP" if nic.up else "NO-CARRIER,BROADCAST,MULTICAST,UP"
            links.append(
                f"{index}: {nic.name}: <{flags}> mtu {nic.mtu} qdisc mq state {'UP' if nic.up else 'DOWN'} "
                f"mode DEFAULT\\    link/ether 02:00:00:00:{self.number:02x}:{index:02x}"
            )
            if nic.address:
                addresses.append(f"{index}: {nic.name}    inet {nic.address} scope global {nic.name}\\ ")
            if nic.up:
                addresses.append(
                    f"{index}: {nic.name}    inet6 fe80::{self.number}:{index}/64 scope link \\ "
                )
        _put(folder / "ip-link", "\n".join(links))
        _put(folder / "ip-address", "\n".join(addresses))
        _put(folder / "bin" / "ip", f'#!/bin/sh\nexec cat "{folder}/ip-$2"').chmod(0o755)


def write_sysfs(root, nics):
    for nic in nics:
        (root / "class" / "net" / nic.name / ("wireless" if nic.wireless else "")).mkdir(
            parents=True, exist_ok=True
        )
        if not nic.device:
            continue
        device = root / "class" / "infiniband" / nic.device
        (device / "device" / "net" / nic.name).mkdir(parents=True, exist_ok=True)
        port = device / "ports" / "1"
        _put(port / "state", "4: ACTIVE" if nic.up else "1: DOWN")
        _put(port / "rate", "100 Gb/sec (2X HDR)" if nic.up else "40 Gb/sec (4X QDR)")
        link_local = "fe80:0000:0000:0000:0000:00ff:fe00:0001"
        gids = {0: (link_local, "IB/RoCE v1"), 1: (link_local, "RoCE v2")} if nic.up else {}
        if nic.up and nic.address:
            packed = IPv4Interface(nic.address).ip.packed.hex()
            mapped = f"0000:0000:0000:0000:0000:ffff:{packed[:4]}:{packed[4:]}"
            gids[2] = mapped, "IB/RoCE v1"
            if nic.gid_index is not None:
                gids[nic.gid_index] = mapped, "RoCE v2"
        for index in range(6):
            gid, kind = gids.get(index, (":".join(["0000"] * 8), None))
            _put(port / "gids" / str(index), gid)
            if kind:  # the kernel refuses to read these for an empty entry
                _put(port / "gid_attrs" / "types" / str(index), kind)
                _put(port / "gid_attrs" / "ndevs" / str(index), nic.name)


def _put(path: Path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")
    return path


def switched(count):
    """With two nodes, this is also what one cable between their outer ports looks like."""
    return [Spark(number).plug(1, 100) for number in range(1, count + 1)]


def looped(sparks):
    """Port 0 of each to port 1 of the next: a mesh of three, or a ring of four."""
    for cable, (spark, following) in enumerate(zip(sparks, [*sparks[1:], sparks[0]], strict=True), 101):
        spark.plug(0, cable)
        following.plug(1, cable)
    return sparks
