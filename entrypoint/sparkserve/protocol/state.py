"""The supervisor's state file, and how to read and show it. Standard library only, so it imports quickly.

`python -m sparkserve.protocol.state FOLDER` prints that state. `container/health.py` is the health check.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from types import GenericAlias
from typing import Any, Literal, get_args, get_origin

from sparkserve.base.files import is_held
from sparkserve.base.findings import Finding, Refusal, error, refuse

FORMAT = 1
STATE_FILE = "state.json"
LOCK_FILE = "supervisor.lock"
LOG_FOLDER = "logs"
FIRST_FAILURE_LOG = "first-failure.log"
HOLDS_WITHOUT_STATE = "No state could be saved. The container stays up, unhealthy."
"""In a container's output, tells the launcher that no state file is coming."""
TRY_AGAIN = "To try again, run the recipe again, or under plain Compose `docker compose restart vllm`."
_MAX_BYTES = 1 << 20

Status = Literal["starting", "ready", "restarting", "failed", "stopping", "stopped"]

PHASES = {
    "prepare": "checking weights and caches",
    "peers": "waiting for the other nodes",
    "start": "starting vLLM",
    "weights": "loading weights",
    "compile": "compiling and profiling",
    "kv-cache": "sizing the KV cache",
    "graphs": "warming up and capturing graphs",
    "server": "starting the API server",
    "answer": "waiting for the first answer",
    "requests": "running warm-up requests",
}


@dataclass
class State:
    """What the supervisor knows of its server.

    Moments are seconds since the epoch. `times` and `last_times` give the seconds spent in each phase.
    """

    recipe: str
    launch_id: str = ""
    fingerprint: str = ""
    started_at: float = 0.0
    pid: int = 0
    rank: int = 0
    nodes: int = 1
    bind_address: str = ""
    port: int = 0
    status: Status = "starting"
    status_since: float = 0.0
    phase: str = ""
    phase_since: float = 0.0
    detail: str = ""
    times: dict[str, float] = field(default_factory=dict)
    last_times: dict[str, float] = field(default_factory=dict)
    """Those of the last boot that ended in an answer."""
    boots: int = 0
    restarts: int = 0
    interrupted_boots: int = 0
    failed_before: bool = False
    """The first failure's log belongs to trouble that is not over, and must not be replaced."""
    models: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Warnings, and the errors behind `failed` or `restarting`."""
    last_failure: list[Finding] = field(default_factory=list)
    """Why the server last went down, kept after it has come back."""
    alive: bool = False
    """Whether the supervisor still runs. Found out on reading."""
    route: str = ""
    """The key of `routes.ROUTES` at which the model answered. An earlier release's supervisor gives none."""
    memory_floor_mib: int | None = None
    """The memory guard's floor, once a boot has begun. 0 means that the guard is off."""
    engine_title: str = "vLLM"
    """The engine's name in messages. An earlier release's supervisor gives none."""

    @property
    def healthy(self) -> bool:
        return self.alive and self.status == "ready"

    def phase_words(self, phase: str) -> str:
        return PHASES.get(phase, phase).replace("vLLM", self.engine_title)

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def _parse(kind: Any, value: Any) -> Any:
    if kind == int | None:
        return None if value is None else _parse(int, value)
    if kind is Finding:
        return Finding(**_parse(dict[str, str], value))
    if isinstance(kind, GenericAlias):
        item = get_args(kind)[-1]
        if get_origin(kind) is list:
            return [_parse(item, each) for each in _parse(list, value)]
        return {key: _parse(item, each) for key, each in _parse(dict, value).items()}
    if kind is Status and value in get_args(Status):
        return value
    if kind is float and type(value) in (int, float) and abs(value) < 1e12:
        return float(value)
    if type(value) is kind and kind is not float:
        return value
    raise TypeError(f"unexpected value {value!r:.40}")


def parse_findings(value: object) -> list[Finding]:
    """Findings from their JSON form. Raises `TypeError` on anything else."""
    return list(_parse(list[Finding], value))


def parse_state(text: str | bytes, source: str = STATE_FILE) -> State:
    """A state from its JSON, which may have come from another node."""
    fix = "Start the recipe again, which writes a new one."
    try:
        stored = _parse(dict, json.loads(text))
        if stored.get("format") != FORMAT:
            found = f"{stored.get('format')!r:.20}"
            raise refuse("state-format", f"{source} has format {found}; this version reads {FORMAT}", fix)
        return State(**{f.name: _parse(f.type, stored[f.name]) for f in fields(State) if f.name in stored})
    except (ValueError, TypeError, RecursionError) as problem:
        raise refuse("state-corrupt", f"{source} is damaged: {problem}", fix) from problem


def is_supervised(folder: Path) -> bool:
    """Whether a supervisor holds this folder. Its lock is visible across containers and dies with it."""
    return is_held(folder / LOCK_FILE)


def read_state(folder: Path) -> State | None:
    """The state in `folder`, or None if nothing ever ran there. Raises `Refusal` if the file is damaged."""
    path = folder / STATE_FILE
    # Asked before and after, so that a supervisor that is just starting or exiting is not taken for dead.
    alive = is_supervised(folder)
    try:
        with path.open("rb") as file:
            state = parse_state(file.read(_MAX_BYTES), str(path))
    except FileNotFoundError:
        return None
    state.alive = alive or is_supervised(folder)
    return state


def boot_logs(folder: Path) -> list[Path]:
    """The boots' logs, oldest first."""
    return sorted((folder / LOG_FOLDER).glob("boot-" + "[0-9]" * 6 + ".log"))


def first_failure_log(folder: Path) -> Path | None:
    path = folder / LOG_FOLDER / FIRST_FAILURE_LOG
    return path if path.is_file() else None


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def describe(state: State, now: float | None = None) -> str:
    """One line, such as `starting: loading weights, 42s (last boot: 1m10s); 1m05s in all (last boot: 4m)`."""
    now = time.time() if now is None else now
    elapsed = duration(now - state.status_since)
    if state.status == "failed":
        causes = [finding.message for finding in state.findings if finding.level == "error"]
        return ": ".join([f"failed {elapsed} ago", *causes[:1]])
    if state.status == "stopped" or (state.status == "stopping" and not state.alive):
        return f"stopped {elapsed} ago"
    if not state.alive:
        return f"gone: the supervisor was killed or the host went down while it was {state.status}"
    if state.status == "ready":
        return f"ready for {elapsed}" + (f" (restarts: {state.restarts})" if state.restarts else "")
    if not state.phase:
        return f"{state.status}, {elapsed}"
    line = f"{state.status}: {state.phase_words(state.phase)}, {duration(now - state.phase_since)}"
    if state.phase in state.last_times:
        line += f" (last boot: {duration(state.last_times[state.phase])})"
    line += f"; {elapsed} in all"
    if state.last_times:
        line += f" (last boot: {duration(sum(state.last_times.values()))})"
    return f"{line}; {state.detail}" if state.detail else line


def health_check(folder: Path) -> int:
    """Print the state for `docker inspect`, and return 0 only while the server answers."""
    try:
        state = read_state(folder)
    except Refusal as refusal:
        print(refusal)
        return 1
    except OSError as problem:
        print(error("state-unreadable", str(problem), "Make the state folder readable by this user."))
        return 1
    if state is None:
        print(f"no supervisor has written to {folder}")
        return 1
    print(describe(state), *state.findings, sep="\n")
    return 0 if state.healthy else 1


if __name__ == "__main__":
    if len(sys.argv) != 2:
        print(f"usage: python -m {__spec__.name} STATE_FOLDER", file=sys.stderr)
        sys.exit(2)
    sys.exit(health_check(Path(sys.argv[1])))
