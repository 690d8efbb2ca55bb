"""Serves a checkpoint with a planned command, through the entrypoint and its supervisor."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.findings import Refusal, refuse
from sparkserve.plan.launch import flag_value, with_flag
from sparkserve.protocol.spec import SPEC_VARIABLE, NodeSpec
from sparkserve.protocol.state import State, read_state

_LOOPBACK = "127.0.0.1"
_ABOUT_THE_REAL_SERVER = ("--revision", "--ssl-keyfile", "--ssl-certfile")


@dataclass(frozen=True)
class Server:
    url: str
    key: str
    state: State
    """As it was when the server became ready."""


@contextmanager
def serving(
    order: NodeSpec, checkpoint: Path, state_root: Path, flags: Mapping[str, str], env: Mapping[str, str]
) -> Iterator[Server]:
    """Start `order` on a port of its own, with `flags` and `env` added. Its log goes to standard error."""
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    url, key = f"http://{_LOOPBACK}:{port}", secrets.token_hex()
    argv = _command(order.argv, checkpoint, {"--host": _LOOPBACK, "--port": str(port), **flags})
    own = order.model_copy(update={"argv": argv, "host": _LOOPBACK, "port": port, "url": url})
    variables = {SPEC_VARIABLE: own.encode(), "VLLM_API_KEY": key, "SPARKSERVE_STATE": str(state_root)}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "sparkserve", "entrypoint"],
        env={**os.environ, **env, **variables},
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
    )
    try:
        yield Server(url, key, _await_ready(process, state_root / order.name))
    finally:
        process.terminate()
        process.wait()


def _command(argv: Sequence[str], checkpoint: Path, flags: Mapping[str, str]) -> tuple[str, ...]:
    words = [*argv[:2], str(checkpoint), *argv[3:]]
    for name in _ABOUT_THE_REAL_SERVER:
        if flag_value(words, name) is not None:
            del words[words.index(name) : words.index(name) + 2]
    for name, value in flags.items():
        words = with_flag(words, name, value)
    return tuple(words)


def _await_ready(process: "subprocess.Popen[bytes]", folder: Path) -> State:
    while True:
        ended = process.poll() is not None
        state = read_state(folder)
        if state and state.pid == process.pid:
            if state.healthy:
                return state
            if state.status == "failed":
                raise Refusal(*state.findings)
        if ended:
            message = f"the entrypoint ended with status {process.returncode} before the model answered"
            raise refuse("entrypoint-failed", message, "Remove the cause above, then try again.")
        time.sleep(0.25)
