"""What `sparkserve run` shows once its plan is accepted: the boot's progress, the URL and the log."""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sparkserve.base.console import silence
from sparkserve.base.findings import Refusal
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.cli.status_line import status_line
from sparkserve.host import claim, servers
from sparkserve.host.cluster import ranks
from sparkserve.host.control import Serving, Show, start_server, stop_server
from sparkserve.host.waiting import Started, follow_log
from sparkserve.plan.launch import Launch, Plan
from sparkserve.plan.request import Request
from sparkserve.protocol.routes import COMPLETIONS, ROUTES
from sparkserve.protocol.state import State, boot_logs, describe

_PEER_PATIENCE = 45


def serve(
    request: Request,
    plan: Plan,
    *,
    native: bool,
    detach: bool,
    as_json: bool,
    on_answer: Callable[[], None] = lambda: None,
) -> int:
    """Start the plan and print where it answers. Unless `detach`, then show its log until it ends."""

    def start() -> Serving:
        serving = start_server(plan.accepted(), request, want_native=native, say=say, progress=boot_progress)
        on_answer()
        return serving

    return show_start(start, plan, detach=detach, as_json=as_json)


def show_start(start: Callable[[], Serving], plan: Plan, *, detach: bool, as_json: bool) -> int:
    """Call `start`, and print where its server answers. `plan` gives the name and the findings."""
    handle_endings(detach)
    serving = start()
    launch, started, state = serving.launch, serving.started, serving.state
    try:
        print_findings(state.findings)
        if as_json:
            where = {"url": f"{launch.url}/v1", "models": state.models}
            print_json(replace(plan, launch=launch).as_json() | where)
        else:
            _print_address(launch, state)
        return 0 if detach else _stay(launch, started)
    except KeyboardInterrupt:
        if detach or not started.fresh:
            say(f"\n{launch.name} carries on. `sparkserve stop {launch.name}` ends it.")
            return 130
        _, problems = stop_server(launch.name)
        if problems:
            raise Refusal(*problems) from None
        say(f"\nStopped {launch.name}.")
        return 0


def handle_endings(detach: bool) -> None:
    """Take SIGTERM as Ctrl-C. A closed terminal is the same, but a detached start or a rollback goes on."""
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def hang_up(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell sends one, and the kernel another
        for descriptor in terminals:  # writing there would now fail, halfway through a change
            silence(descriptor)
        if not (detach or claim.is_undoing()):
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, hang_up)


@contextmanager
def boot_progress() -> Iterator[Show]:
    """Show one boot's phases."""
    asked = False
    with status_line() as show_line:

        def show(state: State) -> None:
            nonlocal asked
            if state.phase == "peers" and time.time() - state.phase_since > _PEER_PATIENCE and not asked:
                asked = True
                _say_how_workers_are(state.recipe)
            show_line((state.status, state.phase), describe(state))

        yield show


def _say_how_workers_are(name: str) -> None:
    """Ask the workers over SSH, which may reach one that the head does not hear, as behind a firewall."""
    server = servers.look_up(name)
    if record := ranks.cluster_of(server):
        for rank in ranks.look_at(server, record)[1:]:
            say(f"rank {rank.number} on {rank.address}: {rank.summary}")


def _example(launch: Launch, state: State) -> tuple[str, Mapping[str, object]]:
    """A route that this server has, and a request for it."""
    if state.route in ROUTES and state.route != COMPLETIONS:
        return state.route, ROUTES[state.route].body
    if launch.recipe.capabilities == ["completion"]:
        return COMPLETIONS, {"prompt": "Once upon a time", "max_tokens": 64}
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}


def _print_address(launch: Launch, state: State) -> None:
    route, request = _example(launch, state)
    body = json.dumps({"model": state.models[0], **request})
    key = ' -H "Authorization: Bearer $API_KEY"' if launch.api_key else ""
    print(f"{launch.name} is ready at {launch.url}/v1")
    if launch.api_key and os.environ.get("API_KEY") != launch.api_key:
        print(f'API_KEY="$({_own_command()} status {launch.name} --key)"')
    print(
        f"curl {shlex.quote(launch.url + route)}{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(body)}",
        flush=True,
    )


def _own_command() -> str:
    """Name this program as the user's shell can run it. In a checkout it is not on the PATH."""
    return "sparkserve" if shutil.which("sparkserve") else f"{shlex.quote(sys.executable)} -m sparkserve"


def _stay(launch: Launch, started: Started) -> int:
    """Show the log until the server ends."""
    say("Ctrl-C stops it." if started.fresh else "Ctrl-C leaves it running.")
    log = boot_logs(started.folder)[-1]
    for chunk in follow_log(started.folder, log, log.stat().st_size, until_failed=True):
        sys.stderr.buffer.write(chunk)
        sys.stderr.buffer.flush()
    state = servers.look_up(launch.name).state
    return 0 if state and state.status == "stopped" else 1
