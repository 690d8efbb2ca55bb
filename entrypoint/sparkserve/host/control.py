"""Start, restart and stop a server, for the command line and for any other program.

A change is a transaction: what can be checked is checked while the earlier server runs, and if the new one
then fails to answer, the earlier one comes back.

    before = last_good(name)                  # host.history
    start_server(launch, request, say=say)    # returns once it answers, or raises Refusal
    restore_server(before, say=say)
    stop_server(name)
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import dataclass
from functools import cache

from sparkserve.base.console import Say
from sparkserve.base.findings import Finding, Refusal, error, os_error, warning
from sparkserve.base.paths import working_folder
from sparkserve.host import claim, history, servers, start
from sparkserve.host.cluster import ranks
from sparkserve.host.cluster.steps import say_as_warnings
from sparkserve.host.history import StoredLaunch
from sparkserve.host.start import Prepared, Staged
from sparkserve.host.waiting import Started, await_answer
from sparkserve.plan.launch import Launch
from sparkserve.plan.request import Request
from sparkserve.protocol.state import State, boot_logs

Show = Callable[[State], None]
Progress = Callable[[], AbstractContextManager[Show]]
"""Entered for each boot. What it yields is called with the boot's state, a few times a second."""


@dataclass(frozen=True)
class Serving:
    """A server that has answered."""

    launch: Launch
    """On a cluster, with each node's own variables."""
    started: Started
    state: State


@dataclass(frozen=True)
class _Caller:
    say: Say
    warn: Say
    """Says each text once, since the checks run more than once."""
    progress: Progress
    heed_stop: Callable[[], None]


def _unseen() -> AbstractContextManager[Show]:
    return nullcontext(lambda _: None)


def start_server(
    launch: Launch,
    request: Request | None = None,
    *,
    say: Say,
    want_native: bool = False,
    progress: Progress = _unseen,
    roll_back: bool = True,
) -> Serving:
    """Start `launch` in place of its recipe's earlier start, and return once it answers.

    Only several nodes need `request`. A failure raises `Refusal` with its cause, after the earlier server
    has come back. A caller that tries one launch after another may turn `roll_back` off.
    """
    with claim.starting(launch.name) as heed_stop:
        caller = _Caller(say, cache(say), progress, heed_stop)
        prepared, running = start.prepare(launch, request, want_native, say, caller.warn)
        if running:
            return _await(prepared.launch if prepared else launch, running, caller)
        assert prepared is not None
        return _change(prepared, caller, roll_back)


def restore_server(stored: StoredLaunch, *, say: Say, progress: Progress = _unseen) -> Serving:
    """Boot a stored launch anew, on its own image, as `start_server` would."""
    with claim.starting(stored.launch.name) as heed_stop, _in_folder_of(stored):
        caller = _Caller(say, cache(say), progress, heed_stop)
        return _change(start.prepare_stored(stored, say, caller.warn), caller, roll_back=True)


def restart_server(name: str, *, previous: bool = False, say: Say, progress: Progress = _unseen) -> Serving:
    """Boot the recipe's last launch that answered, or with `previous` the one before it."""
    return restore_server(history.last_good(name, previous=previous), say=say, progress=progress)


def stop_server(name: str) -> tuple[bool, list[Finding]]:
    """Stop a recipe on every node, cancel its start, and clear its failure from `status`.

    Returns whether there was anything to do, and why some nodes could not be stopped.
    """
    with claim.stopping(name) as cancelled:
        stopped, problems = ranks.stop_everywhere(name)
        try:
            cleared = servers.mark_stopped(name)
        except OSError as problem:  # a full disk must not keep the other recipes from being stopped
            cleared, problems = False, [*problems, os_error(problem)]
    return cancelled or stopped or cleared, problems


def _change(prepared: Prepared, caller: _Caller, roll_back: bool) -> Serving:
    name = prepared.launch.name
    staged = start.stage(prepared, caller.say)
    earlier = staged.earlier if roll_back else None
    caller.heed_stop()
    # Up to here the earlier server has not been touched, and a refusal leaves it serving.
    try:
        return _boot(staged, caller)
    except (Refusal, OSError) as problem:
        causes = _findings(problem)
        if earlier is None:
            raise Refusal(*causes) from None
    except (KeyboardInterrupt, Exception) as problem:  # even a fault of our own must not cost the server
        if earlier is None or isinstance(problem, claim.Cancelled):
            _end_attempt(name, caller.say)
        else:
            say_as_warnings(_bring_back(earlier, caller), caller.say)
        raise
    first = next((each for each in causes if each.level == "error"), causes[0])
    caller.say(f"The new start failed: {first.message}")
    raise Refusal(*causes, *_bring_back(earlier, caller))


def _bring_back(earlier: StoredLaunch, caller: _Caller) -> list[Finding]:
    """Boot the launch that a failed or cancelled one replaced, and say how that went."""
    name = earlier.launch.name
    try:
        with claim.undoing(), _in_folder_of(earlier):
            caller.say(f"Bringing the earlier launch of {name} back; Ctrl-C gives that up.")
            _end_attempt(name, caller.say)
            staged = start.stage(start.prepare_stored(earlier, caller.say, caller.warn), caller.say)
            serving = _boot(staged, caller)
    except (Refusal, OSError) as problem:
        message = f"the earlier launch of {name} did not come back"
        fix = f"Remove its cause, which follows, then run `sparkserve restart {name}`."
        return [error("rollback-failed", message, fix), *_findings(problem)]
    except KeyboardInterrupt:
        _end_attempt(name, caller.say)
        raise
    message = f"the change was undone: {name} serves its earlier launch again, at {serving.launch.url}/v1"
    return [warning("rolled-back", message, "Nothing. The new settings are not in use.")]


def _boot(staged: Staged, caller: _Caller) -> Serving:
    return _await(staged.prepared.launch, start.replace_earlier(staged, caller.say, caller.warn), caller)


def _await(launch: Launch, started: Started, caller: _Caller) -> Serving:
    """Wait until the server answers. If it fails, name the rank that failed first."""
    try:
        with caller.progress() as show:

            def look(state: State) -> None:
                caller.heed_stop()
                show(state)

            state = await_answer(started, look)
    except Refusal:
        server = servers.look_up(launch.name)
        for log in boot_logs(server.folder)[-1:]:
            caller.say(f"The boot's log is kept: {log}")
        record = ranks.cluster_of(server)
        if record and (first := ranks.first_failure(ranks.look_at(server, record))):
            raise Refusal(*first) from None
        raise
    try:
        history.note_answer(launch.name, started.launch_id)
    except (Refusal, OSError) as problem:  # no reason to give up a server that answers
        say_as_warnings(_findings(problem), caller.say)
    return Serving(launch, started, state)


def _end_attempt(name: str, say: Say) -> None:
    say_as_warnings(ranks.stop_everywhere(name)[1], say)
    servers.mark_stopped(name)


def _findings(problem: Refusal | OSError) -> Sequence[Finding]:
    return problem.findings if isinstance(problem, Refusal) else [os_error(problem)]


def _in_folder_of(stored: StoredLaunch) -> AbstractContextManager[object]:
    """Go where an installed sparkserve was run, if that folder is another and is still there."""
    elsewhere = stored.folder != working_folder() and stored.folder.is_dir()
    return chdir(stored.folder) if elsewhere else nullcontext()
