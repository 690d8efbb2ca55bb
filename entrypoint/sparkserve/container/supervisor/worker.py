"""The supervisor of a rank above 0. It runs its engine for as long as the head says so."""

import time
from dataclasses import replace
from typing import NoReturn

from sparkserve.base.findings import Finding, Refusal, error
from sparkserve.container.supervisor.job import Failure, Job
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.link import Instruction, WorkerLink, WorkerStatus, cluster_of
from sparkserve.container.supervisor.preparation import Preparation
from sparkserve.container.supervisor.rank import Rank, StopSignals


class Worker(Rank):
    def __init__(self, job: Job, journal: Journal, signals: StopSignals) -> None:
        super().__init__(job, journal, signals)
        self._report = WorkerStatus(cluster=cluster_of(job), rank=job.rank, activity="preparing")
        self._link = WorkerLink(job, self._report_with_warnings)

    def run(self, preparation: Preparation | None) -> NoReturn:
        """Follow the head's instructions until `Refusal` or `Stopped` is raised."""
        try:
            if preparation:
                self.finish_preparing(preparation)
        except Refusal as refusal:
            self._tell(activity="refused", failure=self._cleaned(Failure(refusal.findings, "final")))
            raise
        self._tell(activity="idle")
        while True:
            self._serve(self._await_boot())

    def _report_with_warnings(self) -> WorkerStatus:
        warnings = tuple(finding for finding in self.state.findings if finding.level == "warning")
        compiles = self.engine.late_compiles if self.engine else 0
        return self._report.model_copy(update={"warnings": warnings, "late_compiles": compiles})

    def _tell(self, **news: object) -> None:
        self._report = self._report.model_copy(update=news)
        if news.get("failure"):
            self._link.exchange()

    def _cleaned(self, failure: Failure) -> Failure:
        return replace(failure, findings=tuple(map(self.journal.clean, failure.findings)))

    def _instruction(self) -> Instruction | None:
        """The head's instruction, unless it has gone silent."""
        heard = self._link.heard
        return heard[1] if heard and time.monotonic() - heard[0] < self.tunables.peer_silence else None

    def _await_boot(self) -> str:
        in_touch = time.monotonic()
        while True:
            if instruction := self._instruction():
                in_touch = time.monotonic()
            if instruction is None:
                self.journal.set_detail(f"the head is not in touch: {self._link.trouble}")
                if time.monotonic() - in_touch > self.tunables.peer_timeout:
                    self._give_up((self._head_missing(),))
            elif instruction.action == "boot" and instruction.boot != self._report.boot:
                return instruction.boot
            elif instruction.action == "give-up":
                self._give_up(instruction.findings)
            else:
                self.journal.set_detail("")
            if self.state.status != "failed":
                self.journal.enter("peers")
            self.pause()

    def _head_missing(self) -> Finding:
        return error(
            "peer-missing",
            f"no word from the head at {self.job.master_address} port {self.job.peer_port} within "
            f"PEER_TIMEOUT={self.tunables.peer_timeout:g} s: {self._link.trouble}",
            "Check that the head is on, that its container runs (`sparkserve status`) and the link is up.",
        )

    def _give_up(self, findings: tuple[Finding, ...]) -> None:
        """Fail with the head's findings.

        A worker that holds keeps listening, and boots again if the head does.
        """
        if not self.job.hold:
            raise Refusal(*findings)
        if self.state.status != "failed" or list(findings) != self.state.last_failure:
            self.journal.fail("failed", findings)

    def _serve(self, boot: str) -> None:
        def action() -> str | None:
            instruction = self._instruction()
            return instruction.action if instruction and instruction.boot == boot else None

        self._tell(activity="running", boot=boot, failure=None)
        failure = self.run_engine(lambda _: action() == "serve", lambda: action() is None)
        instruction = self._instruction()
        self._tell(activity="idle", failure=failure and self._cleaned(failure))
        if failure:
            findings = failure.findings
        elif instruction and instruction.findings:
            findings = instruction.findings
        else:
            message = (
                "the head was stopped or restarted" if instruction else f"lost the head: {self._link.trouble}"
            )
            fix = "Check the head and its link. All ranks boot again once it is back."
            findings = (error("peer-lost", message, fix),)
        self.journal.fail("restarting", findings)
