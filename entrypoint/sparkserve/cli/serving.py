"""What `sparkserve run` shows once its plan is accepted: the boot's progress, the URL and the log."""

import json
import shlex
import signal
import sys
import time
from dataclasses import replace

from sparkserve.base.findings import Refusal
from sparkserve.cli.output import print_findings, print_json, say
from sparkserve.host import launcher, servers
from sparkserve.host.cluster import ranks
from sparkserve.host.waiting import Started, await_answer, follow_log
from sparkserve.plan.launch import Launch, Plan
from sparkserve.plan.request import Request
from sparkserve.protocol.state import State, boot_logs, describe

_SECONDS_BETWEEN_LINES = 30
_PEER_PATIENCE = 45


class _Progress:
    """One line that updates itself on a terminal. In a log, a line for each phase and twice a minute."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._step: tuple[str, str] | None = None
        self._shown_at = 0.0

    def show(self, state: State) -> None:
        step, now = (state.status, state.phase), time.monotonic()
        if self._live:
            if step != self._step:
                self.end()
            # With wrapping off, a long line cannot push the next update down.
            print(f"\r\x1b[K\x1b[?7l{describe(state)}\x1b[?7h", end="", file=sys.stderr, flush=True)
        elif step != self._step or now - self._shown_at > _SECONDS_BETWEEN_LINES:
            say(describe(state))
            self._shown_at = now
        self._step = step

    def end(self) -> None:
        if self._live and self._step:
            say("")


def serve(request: Request, plan: Plan, *, native: bool, detach: bool, as_json: bool) -> int:
    plan, started = _start(request, plan, native)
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


def _start(request: Request, plan: Plan, native: bool) -> tuple[Plan, Started]:
    launch = plan.accepted()
    if len(launch.nodes) > 1:
        from sparkserve.host.cluster.start import start

        return start(request, launch, want_native=native, say=say)
    started = launcher.start(launch, want_native=native, say=say)
    _, problems = ranks.stop_workers(launch.name)  # of an earlier start on several nodes
    print_findings(replace(problem, level="warning") for problem in problems)
    return plan, started


def _await(started: Started) -> State:
    progress, asked = _Progress(), False

    def show(state: State) -> None:
        nonlocal asked
        if state.phase == "peers" and time.time() - state.phase_since > _PEER_PATIENCE and not asked:
            asked = True
            progress.end()
            _say_how_workers_are(started.folder.name)
        progress.show(state)

    try:
        state = await_answer(started, show)
    except Refusal:
        progress.end()
        server = servers.look_up(started.folder.name)
        say(f"The boot's log is kept: `sparkserve logs {server.name}`")
        if (roster := ranks.cluster_of(server)) and (
            first := ranks.first_failure(ranks.look_at(server, roster))
        ):
            raise Refusal(*first) from None
        raise
    progress.end()
    return state


def _say_how_workers_are(name: str) -> None:
    """SSH may still reach a worker that the head does not hear, as behind a firewall."""
    server = servers.look_up(name)
    if roster := ranks.cluster_of(server):
        for rank in ranks.look_at(server, roster)[1:]:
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
