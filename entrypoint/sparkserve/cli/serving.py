"""What `sparkserve run` shows once its plan is accepted: the boot's progress, the URL and the log."""

import json
import shlex
import signal
import sys
import time

from sparkserve.base.findings import Refusal
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.cli.status_line import status_line
from sparkserve.host import servers
from sparkserve.host.cluster import ranks
from sparkserve.host.start import start_launch
from sparkserve.host.waiting import Started, await_answer, follow_log
from sparkserve.plan.launch import Launch, Plan
from sparkserve.plan.request import Request
from sparkserve.protocol.state import State, boot_logs, describe

_PEER_PATIENCE = 45


def serve(request: Request, plan: Plan, *, native: bool, detach: bool, as_json: bool) -> int:
    """Start the plan and print where it answers. Unless `detach`, then show its log until it ends."""
    prepared, started = start_launch(plan.accepted(), request, want_native=native, say=say)
    if prepared and prepared.cluster:
        plan = prepared.cluster.plan
    launch = plan.accepted()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        state = _await(started)
        print_findings(state.findings)
        if as_json:
            print_json(plan.as_json() | {"url": f"{launch.url}/v1", "models": state.models})
        else:
            _print_address(launch, state.models[0])
        return 0 if detach else _stay(launch, started)
    except KeyboardInterrupt:
        if detach or not started.fresh:
            say(f"\n{launch.name} carries on. `sparkserve stop {launch.name}` ends it.")
            return 130
        _, problems = ranks.stop_everywhere(launch.name)
        if problems:
            raise Refusal(*problems) from None
        say(f"\nStopped {launch.name}.")
        return 0


def _await(started: Started) -> State:
    """Show the boot's progress until the server answers. If it fails, name the rank that failed first."""
    asked = False
    try:
        with status_line() as show_line:

            def show(state: State) -> None:
                nonlocal asked
                if state.phase == "peers" and time.time() - state.phase_since > _PEER_PATIENCE and not asked:
                    asked = True
                    _say_how_workers_are(started.folder.name)
                show_line((state.status, state.phase), describe(state))

            return await_answer(started, show)
    except Refusal:
        server = servers.look_up(started.folder.name)
        say(f"The boot's log is kept: `sparkserve logs {server.name}`")
        record = ranks.cluster_of(server)
        if record and (first := ranks.first_failure(ranks.look_at(server, record))):
            raise Refusal(*first) from None
        raise


def _say_how_workers_are(name: str) -> None:
    """Ask the workers over SSH, which may reach one that the head does not hear, as behind a firewall."""
    server = servers.look_up(name)
    if record := ranks.cluster_of(server):
        for rank in ranks.look_at(server, record)[1:]:
            say(f"rank {rank.number} on {rank.address}: {rank.summary}")


def _print_address(launch: Launch, model: str) -> None:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64})
    key = ' -H "Authorization: Bearer $API_KEY"' if launch.api_key else ""
    print(f"{launch.name} is ready at {launch.url}/v1")
    print(
        f"curl {shlex.quote(launch.url + '/v1/chat/completions')}{key} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(body)}",
        flush=True,
    )


def _stay(launch: Launch, started: Started) -> int:
    """Show the log until the server ends."""
    say("Ctrl-C stops it." if started.fresh else "Ctrl-C leaves it running.")
    log = boot_logs(started.folder)[-1]
    for chunk in follow_log(started.folder, log, log.stat().st_size, until_failed=True):
        sys.stderr.buffer.write(chunk)
        sys.stderr.buffer.flush()
    state = servers.look_up(launch.name).state
    return 0 if state and state.status == "stopped" else 1
