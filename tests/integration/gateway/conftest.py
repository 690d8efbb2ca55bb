from contextlib import ExitStack

import pytest

from tests.support.echo_server import Echo
from tests.support.gateways import Gateway, running_as
from tests.support.serving import Cli

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


@pytest.fixture(scope="package")
def adopting(tmp_path_factory):
    """A gateway that has found two servers running: the recipes `left` and `right`."""
    cli = Cli(tmp_path_factory.mktemp("adopting"))
    with ExitStack() as stack:
        servers = {"left": Echo("org/Left", MARKUP), "right": Echo("org/Right", "From the right")}
        for name, server in servers.items():
            url = stack.enter_context(server.serving())
            stack.enter_context(running_as(cli.state, name, url, [server.name, f"{name}-lora"]))
        gateway = stack.enter_context(Gateway(cli, "--alias", "claude-*=right"))
        gateway.servers = servers
        yield gateway
