"""Watch a start through its state folder: its phases, its outcome and its log."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.findings import Refusal, refuse
from sparkserve.protocol.state import State, boot_logs, is_supervised, read_state

_POLL = 0.25
SUPERVISOR_PATIENCE = 180


@dataclass(frozen=True)
class Started:
    folder: Path
    launch_id: str
    fresh: bool
    """False when the same server was running already."""


def await_supervisor(started: Started, last_words: Callable[[], str | None]) -> None:
    """`last_words` gives the entrypoint's output once it has ended, and None until then."""
    deadline = time.monotonic() + SUPERVISOR_PATIENCE
    while _own_state(started) is None:
        if (words := last_words()) is not None and _own_state(started) is None:
            message = f"the entrypoint ended before it started vLLM:\n{words.strip()}"
            raise refuse("entrypoint-failed", message, "Remove the cause above, then start again.")
        if time.monotonic() > deadline:
            message = f"the entrypoint has written nothing to {started.folder} in {SUPERVISOR_PATIENCE} s"
            raise refuse("entrypoint-silent", message, "Look at `docker ps` and `docker logs`.")
        time.sleep(_POLL)


def await_answer(started: Started, show: Callable[[State], None]) -> State:
    """Returns once a real completion has come back. Raises as soon as the boot has failed."""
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


def _has_failed(folder: Path) -> bool:
    state = read_state(folder)
    return state is not None and state.status == "failed"


def follow_log(folder: Path, path: Path, offset: int, *, until_failed: bool = False) -> Iterator[bytes]:
    """What is added to this boot's log and to later boots', for as long as the supervisor lives."""
    while True:
        alive = is_supervised(folder) and not (until_failed and _has_failed(folder))
        later = [log for log in boot_logs(folder) if log.name > path.name]
        with path.open("rb") as file:
            offset = min(offset, file.seek(0, 2))  # a log that reaches its limit loses its middle
            file.seek(offset)
            while chunk := file.read(1 << 16):
                offset += len(chunk)
                yield chunk
        if later:
            path, offset = later[0], 0
        elif not alive:
            return
        else:
            time.sleep(_POLL)
