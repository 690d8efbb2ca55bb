"""Where the server listens, where its users reach it, and who may."""

import ipaddress
from dataclasses import dataclass, replace

from sparkserve.base.findings import Finding, error, warning
from sparkserve.plan.arguments import Arguments
from sparkserve.plan.container_options import Published

ALL_ADDRESSES = "0.0.0.0"


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    listen: tuple[str, int]
    """The same, unless the container has a network of its own."""
    ports: tuple[Published, ...]
    findings: list[Finding]


def settle_address(
    arguments: Arguments, ports: tuple[Published, ...], default_port: int, has_key: bool
) -> tuple[Access, Arguments]:
    """Decide the address, and return the flags that go with it.

    Behind a published port vLLM listens on every address of the container, and Docker on the user's.
    """
    host, origin = str(arguments.value("--host")), arguments.flags["--host"].origin
    port = arguments.value("--port")
    port = default_port if port is None else port
    listen, findings = (host, port), []
    if not 0 < port < 65536:
        findings.append(
            error("bad-value", f"{port} is not a port ({arguments.flags['--port'].origin})", "Set PORT=8000.")
        )
    image = arguments.loaded.recipe.image
    if image and image.port and not any(each.inner == image.port for each in ports):
        ports = (*ports, Published(None, port, image.port))
    if ports:
        listen = (ALL_ADDRESSES, image.port if image and image.port else port)
        usual = "127.0.0.1" if host == "localhost" else host
        ports = tuple(replace(each, address=each.address or usual) for each in ports)
        if served := [each for each in ports if each.inner == listen[1]]:
            widest = min(served, key=lambda each: is_local(str(each.address)))
            origin = origin if widest.address == usual else "-p"
            host, port = str(widest.address), widest.outer
        else:
            message = f"no -p leads to port {listen[1]}, where the server listens"
            findings.append(error("bad-publish", message, f"Pass -p {ports[0].outer}:{listen[1]}"))
        arguments = arguments.copy()
        arguments.flags["--host"] = replace(arguments.flags["--host"], values=(ALL_ADDRESSES,))
    if not is_local(host) and not has_key:
        message = f"the server listens on {host} ({origin}) with no key, so anyone who reaches it can use it"
        findings.append(warning("open-port", message, "Set API_KEY, or BIND_ADDRESS=127.0.0.1."))
    return Access(host, port, listen, ports, findings), arguments


def is_local(host: str) -> bool:
    """Tell whether only this machine can reach a server that listens there."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False  # a host name


# Earlier names.
def plan_access(
    arguments: Arguments, ports: tuple[Published, ...], default_port: int, has_key: bool
) -> Access:
    """Do as `settle_address` does, but change `arguments` in place."""
    access, settled = settle_address(arguments, ports, default_port, has_key)
    arguments.flags.update(settled.flags)
    return access
