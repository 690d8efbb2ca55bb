"""The supervisor of rank 0. It decides when every rank boots, restarts or gives up."""

import time
import uuid
from dataclasses import replace
from typing import NoReturn

from sparkserve.base.findings import Finding, Refusal, error
from sparkserve.container.supervisor.boot import Boot
from sparkserve.container.supervisor.job import Failure, Job
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.link import HeadLink, Instruction, WorkerStatus, beat
from sparkserve.container.supervisor.preparation import Preparation
from sparkserve.container.supervisor.rank import Rank, StopSignals
from sparkserve.protocol.state import duration

BOOT_RETRIES = 2
_MAX_DELAY = 300.0


def _from_rank(rank: int, finding: Finding) -> Finding:
    return replace(finding, message=f"rank {rank}: {finding.message}")


def _precedence(failure: Failure) -> tuple[bool, bool, bool]:
    """Rank a failure as the likely root cause.

    Causes come before effects, and a known race before an exit without a word. Ties go to the earliest.
    """
    return failure.kind != "final", failure.secondary, failure.secondary and failure.kind != "transient"


def _gave_up(failure: Failure, why: str) -> Refusal:
    fix = "Put the cause right, then start again. The first failure's log shows how it began."
    return Refusal(*failure.findings, error("gave-up", f"{why}, so it stays down", fix))


class Head(Rank):
    """Supervises rank 0 and directs the workers. A single node is a head without workers."""

    def __init__(self, job: Job, journal: Journal, signals: StopSignals) -> None:
        super().__init__(job, journal, signals)
        self._link: HeadLink | None = None
        self._retries = 0
        self._boot = ""
        self._joined: set[int] = set()
        """The workers that have been seen to run the present boot."""
        self._first_abroad: Failure | None = None
        self._late_compiles: dict[int, int] = {}

    def run(self, preparation: Preparation | None) -> NoReturn:
        """Boot and restart the ranks until `Refusal` or `Stopped` is raised."""
        try:
            if preparation:
                self._listen(quietly=True)
                self.finish_preparing(preparation)
            while True:
                self._gather()
                self._recover(self._serve())
        except Refusal as refusal:
            self.journal.fail("failed", refusal.findings)
            self._instruct(Instruction(action="give-up", findings=tuple(self.state.last_failure)))
            if self._link:
                self.wait(3 * beat(self.job))  # Long enough for the workers to hear of it.
            raise

    def _instruct(self, instruction: Instruction) -> None:
        if self._link:
            self._link.instruction = instruction

    def _listen(self, *, quietly: bool = False) -> None:
        """Start listening for the workers, unless that is done.

        After a reboot the head's address can come up later than its container.
        """
        if self.job.nodes > 1 and not self._link:
            try:
                self._link = HeadLink(self.job)
            except Refusal:
                if not quietly:
                    raise

    def _reports(self, since: float = 0) -> dict[int, WorkerStatus]:
        """The reports of the workers that are in touch."""
        since = max(since, time.monotonic() - self.tunables.peer_silence)
        heard = dict(self._link.heard) if self._link else {}
        return {rank: report for rank, (moment, report) in sorted(heard.items()) if moment > since}

    def _gather(self) -> None:
        """Wait until every worker is in touch and has no engine."""
        if self.job.nodes == 1:
            return
        self.journal.enter("peers")
        began = time.monotonic()
        while True:
            overdue = time.monotonic() - began > self.tunables.peer_timeout
            try:
                self._listen(quietly=not overdue)
                if self._workers_are_idle(began, overdue):
                    return
            except Refusal as refusal:
                if not self.job.hold:
                    raise
                # Waiting costs nothing, so report the failure and still boot if the ranks turn up.
                if self.state.status != "failed" or list(refusal.findings) != self.state.last_failure:
                    self.journal.fail("failed", refusal.findings)
            self.pause()

    def _workers_are_idle(self, since: float, overdue: bool) -> bool:
        reports = self._reports(since)
        for rank, report in reports.items():
            if report.activity == "refused" and report.failure:
                raise Refusal(*(_from_rank(rank, finding) for finding in report.failure.findings))
        missing = [rank for rank in range(1, self.job.nodes) if rank not in reports]
        if missing and overdue:
            raise Refusal(
                error(
                    "peer-missing",
                    f"no word from rank {', '.join(map(str, missing))} "
                    f"within PEER_TIMEOUT={self.tunables.peer_timeout:g} s",
                    "Check that the node is on, that its container runs (`sparkserve status`) and that it "
                    f"can reach {self.job.master_address} port {self.job.peer_port}.",
                )
            )
        notes = [f"rank {rank} is not in touch" for rank in missing]
        notes += [
            f"rank {rank} is {each.activity}" for rank, each in reports.items() if each.activity != "idle"
        ]
        self.journal.set_detail(", ".join(notes))
        return not notes

    def _serve(self) -> Failure:
        self._boot, self._joined, self._first_abroad = uuid.uuid4().hex, set(), None
        self._instruct(Instruction(action="boot", boot=self._boot))
        own = self.run_engine(self._answered, self._a_worker_is_down)
        if self.job.nodes == 1:
            assert own
            return own
        if own:
            own = replace(own, findings=tuple(_from_rank(0, finding) for finding in own.findings))
        suspects = [failure for failure in (self._first_abroad, own) if failure]
        self._instruct(Instruction(action="wait", findings=suspects[0].findings))
        if all(failure.secondary for failure in suspects):
            suspects += self._hear_workers_out()
        first = min(suspects, key=_precedence)
        self._instruct(Instruction(action="wait", findings=first.findings))
        return first

    def _answered(self, boot: Boot) -> bool:
        # A worker starts only on the instruction to boot, so that one stands until all have followed it.
        if not boot.models or len(self._joined) < self.job.nodes - 1:
            return False
        self._retries = 0
        self._instruct(Instruction(action="serve", boot=self._boot))
        return True

    def _a_worker_is_down(self) -> bool:
        reports = self._reports()
        for rank in range(1, self.job.nodes):
            if failure := self._trouble_of(rank, reports.get(rank)):
                self._first_abroad = failure
                return True
            compiles = reports[rank].late_compiles
            if self.engine and compiles > self._late_compiles.get(rank, 0):
                self.engine.note_late_compile()
            self._late_compiles[rank] = compiles
            for finding in reports[rank].warnings:
                self.journal.warn(_from_rank(rank, finding))
        return False

    def _trouble_of(self, rank: int, report: WorkerStatus | None) -> Failure | None:
        if report is None:
            message = f"rank {rank} has been silent for {self.tunables.peer_silence:g} s"
        elif report.boot != self._boot:
            if rank not in self._joined and report.activity == "idle":
                return None
            message = f"the supervisor of rank {rank} was restarted"
        elif report.failure:
            findings = tuple(_from_rank(rank, finding) for finding in report.failure.findings)
            return replace(report.failure, findings=findings)
        elif report.activity == "running":
            self._joined.add(rank)
            return None
        else:
            message = f"rank {rank} lost touch with the head and stopped its engine"
        fix = "Check that node and its link. All ranks boot again once it is back."
        return Failure((error("peer-lost", message, fix),), "link")

    def _hear_workers_out(self) -> list[Failure]:
        """Wait briefly for the workers' own accounts of a failure.

        A rank that dies is often noticed elsewhere before it has said why.
        """
        asked = time.monotonic()

        def settled() -> bool:
            reports = self._reports(asked)
            done = [report for report in reports.values() if report.activity != "running"]
            return len(done) == self.job.nodes - 1

        self.wait(self.tunables.peer_silence + beat(self.job), settled)
        reports = self._reports()
        return [
            failure
            for rank in range(1, self.job.nodes)
            if (report := reports.get(rank)) is None or report.failure or report.boot != self._boot
            if (failure := self._trouble_of(rank, report))
        ]

    def _recover(self, failure: Failure) -> None:
        """Wait until the next boot is due, or raise `Refusal` if there is to be none."""
        state, served = self.state, bool(self.state.models)
        if failure.kind == "final" or (failure.kind == "plain" and not served):
            raise Refusal(*failure.findings)
        if failure.kind == "transient" and not served:
            if self._retries >= BOOT_RETRIES:
                raise _gave_up(failure, f"the boot failed {self._retries + 1} times in a row")
            count = self._retries = self._retries + 1
            attempt = f"Retry {count} of {BOOT_RETRIES}"
        else:
            if state.restarts >= self.tunables.max_restarts:
                raise _gave_up(failure, f"the server has used up MAX_RESTARTS={self.tunables.max_restarts}")
            count = state.restarts = state.restarts + 1
            attempt = f"Restart {count} of {self.tunables.max_restarts}"
        self.journal.fail("restarting", failure.findings)
        delay = min(self.tunables.restart_delay * 2 ** min(count - 1, 10), _MAX_DELAY)
        self.journal.say(f"{attempt} in {duration(delay)}.")
        self.wait(delay)
