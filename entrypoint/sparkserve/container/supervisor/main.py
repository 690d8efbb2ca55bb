"""The entrypoint's last stage: run vLLM, keep it up, and never loop."""

import os
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, error, refuse, warning
from sparkserve.container.supervisor.head import Head
from sparkserve.container.supervisor.job import Job
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.preparation import Preparation
from sparkserve.container.supervisor.processes import adopt_orphans
from sparkserve.container.supervisor.rank import Stopped, StopSignals
from sparkserve.container.supervisor.store import lock_folder, write_state
from sparkserve.container.supervisor.worker import Worker
from sparkserve.protocol.state import HOLDS_WITHOUT_STATE, TRY_AGAIN, State, first_failure_log, read_state

_MAX_INTERRUPTED_BOOTS = 2


def supervise(job: Job) -> int:
    """Serve until a signal says to stop (0) or nothing more can be done (1).

    Call it on the main thread of a process that has no other threads or children. It takes over the stop
    signals and ends every descendant.
    """
    return _run(job, ())


def hold(
    recipe: str,
    state_dir: Path,
    findings: Sequence[Finding],
    *,
    launch_id: str = "",
    secrets: Sequence[str] = (),
) -> int:
    """Stay alive and unhealthy with these findings until stopped, for when there is nothing to run."""
    job = Job(
        recipe=recipe, argv=(), env={}, state_dir=state_dir, launch_id=launch_id, secrets=secrets, hold=True
    )
    return _run(job, findings)


def _run(job: Job, refused: Sequence[Finding]) -> int:
    signals = StopSignals()
    now = time.time()
    state = State(
        recipe=job.recipe,
        launch_id=job.launch_id,
        fingerprint=job.fingerprint,
        started_at=now,
        status_since=now,
        pid=os.getpid(),
        engine_title=job.engine.title,
        rank=job.rank,
        nodes=job.nodes,
        bind_address=job.bind_address,
        port=job.port,
        alive=True,
    )
    journal = Journal(
        job.state_dir, state, [*job.secrets, job.api_key or ""], job.tunables.boot_log_mib << 20
    )
    try:
        lock, notes = _claim_folder(job, state)
    except Refusal as refusal:
        journal.say("\n".join(map(str, [*refused, *refusal.findings])))
        if job.hold:
            journal.say(f"{HOLDS_WITHOUT_STATE} {TRY_AGAIN}")
        return _stay_down(job, signals)
    journal.new_log()
    for note in notes:
        journal.warn(note)
    try:
        if refused:
            raise Refusal(*refused)
        _refuse_to_loop(job, state)
        adopt_orphans()
        preparation = None
        if job.prepare:
            journal.enter("prepare")
            preparation = Preparation(job, job.prepare, journal, lock)
        (Worker if job.rank else Head)(job, journal, signals).run(preparation)
    except Stopped:
        journal.set_status("stopped")
        journal.say("Stopped.")
        return 0
    except Refusal as refusal:
        journal.fail("failed", refusal.findings)
    except Exception as problem:  # noqa: BLE001 - Exiting would let Docker start the same boot for ever.
        journal.say(traceback.format_exc())
        fix = "Please report this, with the output of `sparkserve logs`."
        journal.fail("failed", [error("supervisor-error", f"the supervisor failed: {problem!r}", fix)])
    return _stay_down(job, signals, journal)


def _stay_down(job: Job, signals: StopSignals, journal: Journal | None = None) -> int:
    if not job.hold:
        return 1
    if journal:
        journal.say(
            f"{job.engine.title} is not running. The container stays up, unhealthy, so that this log is kept."
        )
        journal.say(TRY_AGAIN)
    with suppress(Stopped):
        while True:
            signals.pause()
    if journal:
        journal.set_status("stopped")
    return 0


def _claim_folder(job: Job, state: State) -> tuple[int, list[Finding]]:
    """Lock the state folder, take over what the last supervisor knew, and prove that we can write."""
    notes = []
    try:
        lock = lock_folder(job.state_dir)
        try:
            if earlier := read_state(job.state_dir):
                _inherit(job, state, earlier)
        except Refusal as refusal:
            fix = "Nothing to do: it has been replaced. Only the last boot's times are lost."
            notes = [warning(finding.code, finding.message, fix) for finding in refusal.findings]
            state.failed_before = first_failure_log(job.state_dir) is not None
        write_state(job.state_dir, state)
    except OSError as problem:
        raise refuse(
            "state-unwritable",
            f"cannot write the state folder {job.state_dir}: {problem.strerror}",
            f"Free some disk space, or give the folder to user {os.getuid()}, who runs the server.",
        ) from problem
    return lock, notes


def _inherit(job: Job, state: State, earlier: State) -> None:
    state.last_times = earlier.last_times
    if earlier.fingerprint != job.fingerprint:
        return
    state.failed_before = earlier.failed_before
    state.last_failure = earlier.last_failure
    if earlier.status in ("failed", "stopping", "stopped"):
        return
    # The last supervisor had no chance to say goodbye, and now Docker has started another.
    booting = earlier.status != "ready" and earlier.phase not in ("", "prepare", "peers")
    state.interrupted_boots = earlier.interrupted_boots + booting
    state.restarts = earlier.restarts + (job.rank == 0)


def _refuse_to_loop(job: Job, state: State) -> None:
    """Refuse to boot again after several boots were cut short.

    A boot that freezes the host would otherwise run again after every power cycle.
    """
    if state.interrupted_boots >= _MAX_INTERRUPTED_BOOTS:
        what = f"the last {state.interrupted_boots} boots were cut short"
    elif state.restarts > max(1, job.tunables.max_restarts):
        what = f"the server was cut short {state.restarts} times in a row"
    else:
        return
    raise refuse(
        "interrupted",
        f"{what}: the host went down or the container was killed",
        "If the host froze, lower GPU_MEMORY_UTILIZATION or raise MEMORY_GUARD_MIB in .env. "
        "Start again to try once more.",
    )
