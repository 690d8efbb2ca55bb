"""The servers of this machine, however they were started: find them and stop them."""

import json
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import psutil

from sparkserve.base.files import write_atomically
from sparkserve.base.findings import Finding, Refusal, nearest, refuse, warning
from sparkserve.base.paths import run_command, state_root
from sparkserve.engines.known import engine_of
from sparkserve.host import native_processes
from sparkserve.host.claim import START_LOCK as START_LOCK
from sparkserve.host.claim import is_starting as is_starting
from sparkserve.image import docker
from sparkserve.plan.launch import meeting_point
from sparkserve.protocol.record import Mode, Record, read_record
from sparkserve.protocol.state import LOCK_FILE, STATE_FILE, State, is_supervised, read_state
from sparkserve.recipes.catalogue import recipe_name

RECIPE_LABEL = "sparkserve.recipe"
_STOP_PATIENCE = 60

T = TypeVar("T")


@dataclass(frozen=True)
class Server:
    name: str
    folder: Path
    running: bool
    """Its supervisor is alive, even if vLLM has failed."""
    state: State | None
    record: Record | None
    """None if it never got a plan."""
    findings: tuple[Finding, ...] = ()
    """About files that could not be read."""

    @property
    def mode(self) -> Mode | None:
        return self.record.mode if self.record else None

    def may_hold(self, port: int) -> bool:
        """Tell whether this server listens on `port` when it runs. Without a record, any port may be its."""
        if self.record is None:
            return True
        meeting, engine = meeting_point(self.record.argv), engine_of(self.record.argv)
        return port in (urlsplit(self.record.url).port, *(engine.ports(meeting[1]) if meeting else ()))


def look_up(name: str) -> Server:
    folder = state_root() / name
    findings: list[Finding] = []

    def tolerant(read: Callable[[], T | None]) -> T | None:
        try:
            return read()
        except Refusal as refusal:
            findings.extend(warning(found.code, found.message, found.fix) for found in refusal.findings)
            return None

    state, record = tolerant(partial(read_state, folder)), tolerant(partial(read_record, folder))
    return Server(name, folder, is_supervised(folder), state, record, tuple(findings))


def list_servers() -> list[Server]:
    """Every recipe that has been started here, running or not."""
    return [look_up(path.parent.name) for path in sorted(state_root().glob(f"*/{STATE_FILE}"))]


def find_server(name: str | None = None, *, running: bool = True) -> Server:
    """The named server, or else the only one that runs. With `running` off, the last one started will do."""
    servers = list_servers()
    if name is not None:
        wanted = [server for server in servers if server.name == recipe_name(name)]
    else:
        wanted = [server for server in servers if server.running]
        if not wanted and not running and servers:
            wanted = [max(servers, key=lambda server: server.state.started_at if server.state else 0)]
    if len(wanted) > 1:
        names = ", ".join(server.name for server in wanted)
        raise refuse("several-running", f"several recipes are running: {names}", "Name one of them.")
    if wanted and (wanted[0].running or not running):
        return wanted[0]
    guess = name and not wanted and nearest(name, [server.name for server in servers])
    message = f"{name} is not running" if name else "no recipe is running"
    raise refuse(
        "not-running", message, f"Did you mean {guess}?" if guess else f"Start one: {run_command()} NAME -d"
    )


def containers(name: str) -> list[str]:
    """The recipe's containers, the launcher's and plain Compose's, that keep their state where we look."""
    try:
        ids = docker.list_containers(RECIPE_LABEL)
    except Refusal as refusal:
        if refusal.findings[0].code == "docker-unavailable":
            return []  # a machine for native mode
        raise
    found = []
    for details in filter(None, (docker.inspect("container", container) for container in ids)):
        sources = [os.path.realpath(mount["Source"]) for mount in details["Mounts"] if mount["Source"]]
        if (
            recipe_name(docker.labels(details)[RECIPE_LABEL]) == name
            and str(state_root().resolve()) in sources
        ):
            found.append(details["Id"])
    return found


def stop(server: Server) -> bool:
    """Stop a server on this machine, and return whether there was anything to stop. The logs stay."""
    ids = containers(server.name)
    if ids:
        docker.run("stop", *ids)
        docker.run("rm", "--volumes", *ids)
    native = native_processes.end(server.name)
    if is_supervised(server.folder):
        _stop_process(server)
    return bool(ids) or native or server.running


def mark_stopped(name: str) -> bool:
    """Record as stopped a server that failed or was killed, and return whether it had. Its log stays."""
    server = look_up(name)
    if server.running or server.state is None or server.state.status == "stopped":
        return False
    stopped = replace(server.state, status="stopped", status_since=time.time())
    write_atomically(server.folder / STATE_FILE, json.dumps(stopped.as_json(), indent=1))
    return True


def _stop_process(server: Server) -> None:
    # A container's process id means nothing here, so find who holds this folder's lock.
    lock = str((server.folder / LOCK_FILE).resolve())
    holders = [
        process
        for process in psutil.process_iter(["cmdline"])
        if "entrypoint" in (process.info["cmdline"] or ()) and _has_open(process, lock)
    ]
    for process in holders:
        process.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + (_STOP_PATIENCE if holders else 0)
    while is_supervised(server.folder):
        if time.monotonic() > deadline:
            raise refuse(
                "stop-failed",
                f"{server.name} is still running: a process holds {lock}",
                "If it is in a container, check that `docker ps` works for your user. Otherwise kill it.",
            )
        time.sleep(0.1)


def _has_open(process: psutil.Process, path: str) -> bool:
    try:
        return any(file.path == path for file in process.open_files())
    except psutil.Error:  # it has just ended, or is another user's
        return False
