"""A recipe's last two launches that answered, kept so that either can be started again.

They hold secrets. So they are readable by their owner alone, and lie outside the state folder, which every
container mounts.
"""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparkserve.base.files import write_atomically
from sparkserve.base.findings import Refusal, refuse
from sparkserve.base.paths import cache_root, run_command, state_root
from sparkserve.host import servers
from sparkserve.plan.launch import Launch
from sparkserve.settings.rules import ENGINE_PREFIXES, HOST_VARIABLES
from sparkserve.weights.source import hf_home, hub_cache

_KEPT = 2


class StoredLaunch(BaseModel, frozen=True):
    """All that it takes to start a launch again, whatever has become of its recipe and of `.env`."""

    launch_id: str
    launch: Launch
    """Its `host_env` lacks the shell's unrelated variables: start `revived(launch)`."""
    image: str | None
    venv: Path | None
    """Native mode's, in place of an image."""
    folder: Path
    """Where its relative file names start."""
    unplaced: Launch | None = None
    """On a cluster, the launch without each node's own variables."""
    given: dict[str, str] = {}
    """On a cluster, what `.env` and `-e` gave, which says where the workers keep their files."""

    @property
    def runtime(self) -> str | Path:
        return self.venv or str(self.image)

    def is_like(self, other: "StoredLaunch") -> bool:
        """Tell whether both start the same server."""
        ours, theirs = (
            (each.runtime, each.launch.nodes, each.launch.supervision, each.launch.container)
            for each in (self, other)
        )
        return ours == theirs


class History(BaseModel, frozen=True):
    format: Literal[1] = 1
    good: tuple[StoredLaunch, ...] = ()
    """The launches that have answered, the latest first."""
    attempt: StoredLaunch | None = None
    """A later one, which has not been seen to answer."""

    def with_id(self, launch_id: str) -> StoredLaunch | None:
        return next(
            (each for each in (self.attempt, *self.good) if each and each.launch_id == launch_id), None
        )


def history_file(name: str) -> Path:
    """Name the recipe's file. Each state folder has servers, and so a history, of its own."""
    owner = hashlib.sha256(bytes(state_root().resolve())).hexdigest()[:12]
    return cache_root() / "launches" / owner / f"{name}.json"


def read_history(name: str) -> History:
    """Read a recipe's history. An attempt that answers by now counts as good: its launcher may have died."""
    history = _read(history_file(name))
    state, attempt = servers.look_up(name).state, history.attempt
    if attempt and state and state.healthy and state.launch_id == attempt.launch_id:
        return _promoted(history, attempt)
    return history


def _read(path: Path) -> History:
    try:
        return History.model_validate(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return History()
    except (ValueError, RecursionError) as problem:
        # Never pydantic's whole text, which quotes the values.
        why = problem.errors()[0]["msg"] if isinstance(problem, ValidationError) else "it is not JSON"
        message = f"{path} is damaged or from another version, so the earlier launches are unknown: {why}"
        raise refuse("state-corrupt", message, "Start the recipe again, which writes a new one.") from None


def stored_launches(path: Path) -> list[StoredLaunch]:
    """Return every launch in a history file, which may be another state folder's."""
    history = _read(path)
    return [*history.good, *filter(None, [history.attempt])]


def note_attempt(history: History, attempt: StoredLaunch) -> None:
    """Save a launch that is about to start."""
    write_history(attempt.launch.name, History(good=history.good, attempt=attempt))


def note_answer(name: str, launch_id: str) -> None:
    """Save that a launch has answered."""
    history = read_history(name)
    if stored := history.with_id(launch_id):
        write_history(name, _promoted(history, stored))


def last_good(name: str, *, previous: bool = False) -> StoredLaunch:
    """Return the recipe's last launch that answered, or with `previous` the different one before it."""
    good = read_history(name).good
    if len(good) > previous:
        return good[previous]
    if good:
        raise refuse(
            "no-earlier-launch", f"{name} has answered with one set of settings only", "Leave --previous out."
        )
    message = f"the launcher has not seen {name} answer, so there is no launch to start again"
    raise refuse(
        "no-earlier-launch",
        message,
        f"Start it with {run_command()}. Under plain Compose, use `docker compose restart`.",
    )


def running_launch(server: servers.Server) -> Launch | None:
    """Return what the launcher started this server with. None if it is not known, as under plain Compose."""
    try:
        stored = server.state and read_history(server.name).with_id(server.state.launch_id)
    except Refusal:
        return None  # the next start reports the damage, and replaces the file
    return stored.launch if stored else None


def for_keeping(launch: Launch) -> Launch:
    """Leave the shell's unrelated variables out of a launch, and fix where its weights are."""
    env = launch.host_env
    kept = {name: value for name, value in env.items() if _matters(name) or os.environ.get(name) != value}
    return replace(
        launch, host_env=kept | {"HF_HOME": str(hf_home(env)), "HF_HUB_CACHE": str(hub_cache(env))}
    )


def revived(launch: Launch) -> Launch:
    """Give a stored launch this shell's unrelated variables, and none that the engine would read."""
    unrelated = {name: value for name, value in os.environ.items() if not _matters(name)}
    return replace(launch, host_env={**unrelated, **launch.host_env})


def _matters(name: str) -> bool:
    return name in HOST_VARIABLES or name.startswith(ENGINE_PREFIXES)


def _promoted(history: History, answered: StoredLaunch) -> History:
    others = [each for each in history.good if not each.is_like(answered)]
    return History(good=(answered, *others)[:_KEPT])


def write_history(name: str, history: History) -> None:
    path = history_file(name)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    text = json.dumps(history.model_dump(mode="json"), indent=1)
    write_atomically(path, text, mode=0o600, durable=True, sole_writer=True)
