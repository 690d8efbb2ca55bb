"""`sparkserve connect`: the settings that point a client at the gateway, or at one server."""

import argparse
import asyncio
import getpass
import json
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import psutil

from sparkserve.base.findings import Finding, refuse, warning
from sparkserve.cli.output import print_findings, say
from sparkserve.gateway.clients import CLIENTS, KEY_VARIABLE, Client, Connection
from sparkserve.gateway.record import GatewayRecord, ListedModel, running_gateway
from sparkserve.host.history import running_launch
from sparkserve.host.servers import Server, find_server, look_up
from sparkserve.plan.address import is_local
from sparkserve.plan.launch import local_url
from sparkserve.protocol.state import describe
from sparkserve.recipes.catalogue import recipe_name
from sparkserve.watch.endpoint import Endpoint, endpoint_of, fetch_text

_AGENT_CONTEXT = 32768
"""A coding agent's own instructions and tools take a large part of this."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", type=str.lower, choices=CLIENTS, metavar="CLIENT", help=", ".join(CLIENTS))
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="default: the gateway's, or the one that runs"
    )
    parser.add_argument(
        "--host", type=_host, metavar="NAME", help="the name by which the client reaches this machine"
    )


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.:-]+", host := text.strip("[] "), re.ASCII) or host.count(":") == 1:
        raise argparse.ArgumentTypeError("write a host name or an IP address, without http:// or a port")
    return host


def execute(args: argparse.Namespace) -> int:
    client, gateway, name = CLIENTS[args.client], running_gateway(), args.recipe and recipe_name(args.recipe)
    if gateway and (not name or name in [model.name for model in gateway.models]):
        address, port, has_key, models = (
            gateway.address,
            gateway.port,
            gateway.has_key,
            _of_gateway(gateway, name),
        )
        key_is = "the gateway's API_KEY"
    else:
        address, port, has_key, models = _of_server(server := find_server(args.recipe))
        key_is = f"what `sparkserve status {server.name} --key` prints"
    on_loopback = is_local(address)
    url = local_url(args.host or _reachable(address), port)
    connection = Connection(url, on_loopback and not args.host, has_key, models)
    if "chat" not in connection.model.capabilities and client.is_agent:
        fix = f"Name a chat model: sparkserve connect {args.client} RECIPE"
        raise refuse("not-a-chat-model", f"{connection.model.name} does not chat", fix)
    say(client.where + (f" First set {KEY_VARIABLE} there to {key_is}." if has_key else ""))
    print(client.settings(connection), flush=True)
    if on_loopback:
        tunnel = f"ssh -N -L {port}:{local_url(address, port).removeprefix('http://')}"
        say(
            "It listens on loopback. For another machine, start it with BIND_ADDRESS=0.0.0.0 and an API_KEY, "
            f"or keep this running there: {tunnel} {getpass.getuser()}@{socket.gethostname()}"
        )
    print_findings(_cautions(client, connection.model))
    return 0


def _of_gateway(gateway: GatewayRecord, name: str | None) -> list[ListedModel]:
    """List the gateway's models: the named one first, then those that chat, then those that run."""
    endpoints = {model.name: endpoint_of(look_up(model.name)) for model in gateway.models}
    models = [
        model.model_copy(update={"context": _context_of(endpoint)})
        if (endpoint := endpoints[model.name])
        else model
        for model in gateway.models
    ]
    return sorted(
        models,
        key=lambda each: (each.name != name, "chat" not in each.capabilities, not endpoints[each.name]),
    )


def _of_server(server: Server) -> tuple[str, int, bool, list[ListedModel]]:
    if not ((endpoint := endpoint_of(server)) and server.state and server.record):
        now = f": {describe(server.state)}" if server.state else ""
        fix = "Wait until `sparkserve status` says that it is ready. On a cluster, ask on the head."
        raise refuse("not-serving", f"{server.name} is not serving{now}", fix)
    model = ListedModel.of(endpoint.models[0], _context_of(endpoint), server.record.recipe)
    launch = running_launch(server)  # behind a published port, the supervisor knows only the inner address
    address, port = (launch.host, launch.port) if launch else (server.state.bind_address, server.state.port)
    return address, port, bool(endpoint.key), [model]


def _context_of(endpoint: Endpoint) -> int | None:
    """Ask the server, which may have chosen its context itself."""

    async def ask() -> str:
        async with aiohttp.ClientSession() as session:
            return await fetch_text(session, endpoint, "/v1/models")

    context = json.loads(asyncio.run(ask()))["data"][0].get("max_model_len")
    return context if isinstance(context, int) else None


def _reachable(address: str) -> str:
    """Name an address of this machine for a server that listens on all of them."""
    if address not in ("0.0.0.0", "::"):
        return address
    # The user has reached this one already.
    if len(words := os.environ.get("SSH_CONNECTION", "").split()) == 4 and (":" in words[2]) == (
        ":" in address
    ):
        return words[2]
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    defaults = sorted((int(route[6]), route[0]) for route in routes if route[1] == "00000000")
    family, known = socket.AF_INET6 if ":" in address else socket.AF_INET, psutil.net_if_addrs()
    own = (each.address for _, link in defaults for each in known.get(link, ()) if each.family == family)
    return next((each for each in own if "%" not in each), socket.gethostname())


def _cautions(client: Client, model: ListedModel) -> Iterator[Finding]:
    if not client.is_agent:
        return
    if "tools" not in model.capabilities:
        message = f"the recipe of {model.name} does not list `tools`, and a coding agent works by tool calls"
        yield warning(
            "no-tools", message, "Name another recipe. `sparkserve smoke` shows what a model can do."
        )
    if model.context is None:
        message = f"{model.name} chooses its context when it boots, so these settings give none"
        yield warning("context-unknown", message, "Run this again while it serves.")
    elif model.context < _AGENT_CONTEXT:
        message = f"{model.name} has a context of {model.context:,} tokens, which a coding agent soon fills"
        yield warning(
            "short-context", message, "Raise MAX_MODEL_LEN. `sparkserve fit` says how far it can go."
        )
