"""What the command line may add to the container: mounts, published ports and limits."""

import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from sparkserve.base.findings import Finding, error

_PORTS = re.compile(r"(?:\[?([0-9a-fA-F.:]+?)\]?:)?(\d{1,5}):(\d{1,5})(?:/tcp)?")


@dataclass(frozen=True)
class Volume:
    source: str
    """A full path, or the name of a Docker volume."""
    target: str
    read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> "Volume":
        """Read the option's text. Raises ValueError with the reason."""
        source, target, mode, *rest = (*text.split(":"), "", "")[: max(3, text.count(":") + 1)]
        if rest or not source or not target.startswith("/") or mode not in ("", "ro", "rw"):
            raise ValueError("write SOURCE:/TARGET or SOURCE:/TARGET:ro")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]+", source):
            source = os.path.abspath(os.path.expanduser(source))
        return cls(source, os.path.normpath(target), mode == "ro")

    def holds(self, path: str) -> bool:
        return PurePosixPath(path).is_relative_to(self.target)


@dataclass(frozen=True)
class Published:
    address: str | None
    """On the host. None for the address that the server would otherwise listen on."""
    outer: int
    inner: int

    @classmethod
    def parse(cls, text: str) -> "Published":
        found = _PORTS.fullmatch(text)
        if not found or not all(0 < int(port) < 65536 for port in found.group(2, 3)):
            raise ValueError("write HOST_PORT:CONTAINER_PORT, or ADDRESS:HOST_PORT:CONTAINER_PORT")
        return cls(str(ipaddress.ip_address(found[1])) if found[1] else None, int(found[2]), int(found[3]))


@dataclass(frozen=True)
class ContainerOptions:
    volumes: tuple[Volume, ...] = ()
    ports: tuple[Published, ...] = ()
    """With any, the container has a network of its own."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """By Compose's keys, such as `mem_limit`."""
    keep_compile_cache: bool = True
    name: str | None = None

    @property
    def need_container(self) -> bool:
        return bool(self.volumes or self.ports or self.limits or not self.keep_compile_cache)


def check_options(options: ContainerOptions, nodes: int) -> Iterator[Finding]:
    for volume in options.volumes:
        if volume.source.startswith("/") and not os.path.exists(volume.source):
            yield error(
                "bad-volume", f"{volume.source} does not exist (-v)", "Create it, or correct the path."
            )
    if options.ports and nodes > 1:
        message = "-p gives the container a network of its own, and several nodes need the host's"
        yield error("bad-publish", message, "Use --port and --host.")
