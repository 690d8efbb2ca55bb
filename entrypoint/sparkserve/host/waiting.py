"""Watch a start through its state folder: its phases, its outcome and its log."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.host import servers
from sparkserve.host.logs import Piece, head_log
from sparkserve.image import docker
from sparkserve.protocol.state import HOLDS_WITHOUT_STATE, State, is_supervised, read_state

_POLL = 0.25
SUPERVISOR_PATIENCE = 180


@dataclass(frozen=True)
class Started:
    folder: Path
    launch_id: str
    fresh: bool
    """False when the same server was running already."""


def await_supervisor(started: Started, last_words: Callable[[], str | None]) -> None:
    """Wait for this start's supervisor. `last_words` is the entrypoint's output once it has ended."""
    deadline = time.monotonic() + SUPERVISOR_PATIENCE
    while _own_state(started) is None:
        if (words := last_words()) is not None and _own_state(started) is None:
            message = f"the entrypoint ended before it started the engine:\n{words.strip()}"
            raise refuse("entrypoint-failed", message, "Remove the cause above, then start again.")
        if time.monotonic() > deadline:
            message = f"the entrypoint has written nothing to {started.folder} in {SUPERVISOR_PATIENCE} s"
            raise refuse("entrypoint-silent", message, "Look at `docker ps` and `docker logs`.")
        time.sleep(_POLL)


def await_answer(started: Started, show: Callable[[State], None]) -> State:
    """Wait until a real completion has come back. Refuse as soon as the boot has failed."""
    while True:
        state = _own_state(started)
        if state is not None and state.healthy:
            return state
        if state is not None and state.status == "failed":
            raise Refusal(*state.findings)
        if not is_supervised(started.folder):
            if (state := _own_state(started)) and state.status == "failed":
                raise Refusal(*state.findings)
            raise refuse("stopped", "the server was stopped before it answered", "See `sparkserve logs`.")
        if state is not None:
            show(state)
        time.sleep(_POLL)


def _own_state(started: Started) -> State | None:
    try:
        state = read_state(started.folder)
    except Refusal:
        return None  # an earlier start's damaged file, which the supervisor replaces and reports
    return state if state and state.launch_id == started.launch_id else None


def last_words(name: str) -> str | None:
    """Return the output of a recipe's container that has given up, and remove it. None while it starts."""
    for container in servers.containers(name):
        details = docker.inspect("container", container)
        _, output, errors = docker.attempt("logs", "--tail=30", container)
        first_run = details and details["State"]["Status"] == "running" and not details["RestartCount"]
        if first_run and HOLDS_WITHOUT_STATE not in output + errors:
            return None
        docker.attempt("rm", "--force", container)  # it never reached the supervisor, which prevents loops
        return (output + errors).partition(HOLDS_WITHOUT_STATE)[0]
    return "The container is gone."


def follow_log(folder: Path, path: Path, offset: int, *, until_failed: bool = False) -> Iterator[bytes]:
    """Yield what is added to this boot's log and to later boots', for as long as the supervisor lives."""

    def has_failed() -> bool:
        return until_failed and (state := read_state(folder)) is not None and state.status == "failed"

    def fail(finding: Finding) -> None:
        raise Refusal(finding)

    seen = Piece(path.name, offset, b"", "", alive=True)
    return head_log(folder).follow(seen, fail, partial(is_supervised, folder), until=has_failed)
