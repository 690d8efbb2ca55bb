"""A client of the Docker SDK that talks to the same engine as the `docker` command.

The requests travel through `docker system dial-stdio`, as the SDK's own do over SSH. So the command alone
decides what a context, DOCKER_HOST, TLS and ~/.ssh/config mean, and `ssh://` needs no second SSH client.
"""

import socket
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from docker import APIClient
from requests.adapters import BaseAdapter, HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

_ANSWER_SECONDS = 120
_EXIT_SECONDS = 2

StartDocker = Callable[..., "subprocess.Popen[bytes]"]


@contextmanager
def connect(start_docker: StartDocker) -> Iterator[APIClient]:
    """Open a client for the length of the block. `start_docker` starts the `docker` command."""
    with ExitStack() as cleanup:

        class Connection(HTTPConnection):
            def connect(self) -> None:
                self.sock = cleanup.enter_context(_dial(start_docker))

        class Pool(HTTPConnectionPool):
            ConnectionCls = Connection

        pool = cleanup.enter_context(Pool("localhost"))
        yield cleanup.enter_context(_Client(_Adapter(pool)))


@contextmanager
def _dial(start_docker: StartDocker) -> Iterator[socket.socket]:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            # `docker version` gives the reason afterwards, if no engine answers.
            pipes = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.DEVNULL}
            process = start_docker("system", "dial-stdio", **pipes)
        try:
            ours.settimeout(_ANSWER_SECONDS)
            yield ours
        finally:
            ours.close()
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


class _Adapter(HTTPAdapter):
    def __init__(self, pool: HTTPConnectionPool) -> None:
        super().__init__()
        self._pool = pool

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> HTTPConnectionPool:
        return self._pool

    get_connection = get_connection_with_tls_context  # its name before requests 2.32


class _Client(APIClient):
    def __init__(self, adapter: BaseAdapter) -> None:
        self._adapter = adapter  # first, because the SDK asks for the engine's version at once
        super().__init__(timeout=_ANSWER_SECONDS)

    @property
    def _general_configs(self) -> dict[str, Any]:
        """No registry logins: inspection needs none, and the SDK fails on some that the command accepts."""
        return {"auths": {"localhost": {}}}  # given nothing, it would read the user's file again

    @_general_configs.setter
    def _general_configs(self, users_own: object) -> None:
        """Discard the user's configuration, which the SDK has just read."""

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._adapter

    def merge_environment_settings(self, *_: Any, **__: Any) -> Any:
        """Ignore the shell's proxy and certificate settings: the `docker` command applies its own."""
        return {}
