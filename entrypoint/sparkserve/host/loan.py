"""Borrow a recipe's place for trials or a benchmark, and give it back as it was.

Trials would push the user's launches out of the history. So the history is set aside in a file, beside the
launch that was serving, where it also outlives a borrower that is killed.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from sparkserve.base.console import Say
from sparkserve.base.files import exclusive, write_atomically
from sparkserve.base.findings import Refusal, error, refuse
from sparkserve.host import claim, control, servers
from sparkserve.host.cluster.steps import say_as_warnings
from sparkserve.host.history import History, StoredLaunch, history_file, read_history, write_history
from sparkserve.plan.request import Request

_TRIAL = "SPARKSERVE_TRIAL"


class _Loan(BaseModel, frozen=True):
    history: History
    earlier: StoredLaunch | None


def as_trial(request: Request) -> Request:
    """Mark a request, so that the history tells its launch from the user's own. The engine sees no change."""
    return replace(request, inherited={**request.inherited, _TRIAL: "1"})


def is_serving(stored: StoredLaunch) -> bool:
    return _serving_id(stored.launch.name) == stored.launch_id


def to_give_back(name: str) -> StoredLaunch | None:
    """Return the launch that `borrowing` would bring back, or refuse a server that it could not."""
    return _loan(name).earlier


@contextmanager
def borrowing(name: str, *, say: Say, progress: control.Progress) -> Iterator[StoredLaunch | None]:
    """Yield the launch that serves this recipe, if any, and see that it serves again however the block ends.

    Only a `sparkserve stop`, which the block raises as the refusal `cancelled`, leaves it stopped.
    """
    path = _loan_file(name)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with exclusive(path.with_suffix(".loan-lock"), f"measuring {name}"):
        loan = _loan(name)
        text = json.dumps(loan.model_dump(mode="json"))
        write_atomically(path, text, mode=0o600, durable=True, sole_writer=True)
        wanted = loan.earlier
        try:
            yield wanted
        except Refusal as refusal:
            if any(finding.code == "cancelled" for finding in refusal.findings):
                wanted = None
            raise
        finally:
            write_history(name, loan.history)
            path.unlink(missing_ok=True)
            with claim.undoing():
                _give_back(name, wanted, say, progress)


def _loan_file(name: str) -> Path:
    return history_file(name).with_suffix(".loan")


def _serving_id(name: str) -> str | None:
    server = servers.look_up(name)
    if server.running and server.state and server.state.status not in ("failed", "stopping", "stopped"):
        return server.state.launch_id
    return None


def _loan(name: str) -> _Loan:
    """Describe what is there now, or return the loan of a killed borrower whose trial is still the latest."""
    history, path = read_history(name), _loan_file(name)
    latest = history.attempt or next(iter(history.good), None)
    if latest and _TRIAL in latest.launch.host_env and path.exists():
        try:
            return _Loan.model_validate(json.loads(path.read_bytes()))
        except ValueError:
            message = f"{path} is damaged, so what served before the last tuning is unknown"
            raise refuse("state-corrupt", message, f"Start {name} as you want it, then try again.") from None
    if (launch_id := _serving_id(name)) is None:
        return _Loan(history=history, earlier=None)
    if (earlier := history.with_id(launch_id)) is None:
        message = f"the launcher has no copy of how {name} was started, so it could not put it back"
        raise refuse("no-way-back", message, f"Run `sparkserve stop {name}` first. Nothing has been changed.")
    return _Loan(history=history, earlier=earlier)


def _give_back(name: str, earlier: StoredLaunch | None, say: Say, progress: control.Progress) -> None:
    if earlier and is_serving(earlier):
        return
    again = f"`sparkserve restart {name}` starts it."
    if earlier:
        say(f"Putting the earlier launch of {name} back; Ctrl-C gives that up.")
    try:
        say_as_warnings(control.stop_server(name)[1], say)
        if earlier:
            serving = control.restore_server(earlier, say=say, progress=progress)
            say(f"{name} serves its earlier launch again, at {serving.launch.url}/v1")
    except Refusal as refusal:
        if earlier is None:
            raise
        message = f"the earlier launch of {name} did not come back"
        lost = error("rollback-failed", message, f"Remove its cause, which follows. Then {again}")
        raise Refusal(lost, *refusal.findings) from None
    except KeyboardInterrupt:
        if earlier:
            say(f"\nThe earlier launch of {name} is not back. {again}")
        raise
