"""Runs a job's `prepare` in a forked child, so that its imports and its memory go when it is done."""

import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping

from sparkserve.base.console import Notify
from sparkserve.base.findings import Finding, Refusal, os_error, refuse
from sparkserve.container.diagnosis.explain import OWN_PREFIX, Diagnoser
from sparkserve.container.supervisor.boot import exit_words
from sparkserve.container.supervisor.job import Job, Prepare
from sparkserve.container.supervisor.journal import Journal
from sparkserve.container.supervisor.memory import MemoryGuard
from sparkserve.container.supervisor.output import Output
from sparkserve.container.supervisor.processes import Family
from sparkserve.protocol.state import duration, parse_findings

_LONGEST_PAUSE = 300.0


def _outlasting_the_hub(prepare: Prepare, progress: Notify, job: Job) -> Mapping[str, str]:
    """Prepare. A supervisor that holds has nobody to start it again, so it waits for the Hub without end."""
    pause = max(job.tunables.restart_delay, 1)
    while True:
        try:
            return prepare(progress)
        except Refusal as refusal:
            errors = [finding for finding in refusal.findings if finding.level == "error"]
            if not job.hold or {finding.code for finding in errors} != {"hub-unreachable"}:
                raise
            progress(f"{errors[0].message}. Starting over in {duration(pause)}. {errors[0].fix}")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _work(job: Job, prepare: Prepare, result: int, folder_lock: int) -> None:
    os.close(folder_lock)
    warnings: list[Finding] = []
    refusal: tuple[Finding, ...] = ()
    env: dict[str, str] = {}

    def progress(news: str | Finding) -> None:
        if isinstance(news, Finding):
            warnings.append(news)
        else:
            print(f"{OWN_PREFIX}{news}", flush=True)

    try:
        env = dict(_outlasting_the_hub(prepare, progress, job))
    except Refusal as problem:
        refusal = problem.findings
    except OSError as problem:
        refusal = (os_error(problem),)
    except Exception:
        traceback.print_exc()
        raise
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    with open(result, "w") as file:
        outcome = {"env": env, "warnings": warnings, "refusal": refusal}
        json.dump(outcome, file, default=Finding.as_json)


class Preparation:
    def __init__(self, job: Job, prepare: Prepare, journal: Journal, folder_lock: int) -> None:
        self._journal = journal
        self._guard = MemoryGuard(job.tunables, guarded=job.engine.title)
        self._diagnoser = Diagnoser()
        with tempfile.TemporaryFile(dir=job.state_dir) as nameless:  # conda's Python has no memfd_create
            self._result = os.dup(nameless.fileno())
        sys.stdout.flush()
        sys.stderr.flush()
        self._family = Family.fork(lambda: _work(job, prepare, self._result, folder_lock))
        self._output = Output(self._family.output, journal, self._read)

    def _read(self, text: str) -> None:
        self._journal.write(text)
        self._diagnoser.feed(text)
        if OWN_PREFIX in text:
            self._journal.set_detail(text.rpartition(OWN_PREFIX)[2].partition("\n")[0])

    def poll(self) -> dict[str, str] | None:
        """The extra environment, or None while the work goes on. Raises `Refusal` if it failed."""
        if low_memory := self._guard.check(time.monotonic()):
            raise Refusal(low_memory)
        if (status := self._family.poll()) is None:
            return None
        self.end(0)
        if status:
            if cause := self._diagnoser.cause():
                raise Refusal(cause.finding)
            message = f"the checks before the boot {exit_words(status).replace('was', 'were')}"
            raise refuse("prepare-failed", message, "`sparkserve logs` shows how far they got.")
        with open(self._result) as file:
            file.seek(0)
            outcome = json.load(file)
        for finding in parse_findings(outcome["warnings"]):
            self._journal.warn(finding)
        if outcome["refusal"]:
            raise Refusal(*parse_findings(outcome["refusal"]))
        return dict(outcome["env"])

    def end(self, grace: float) -> None:
        self._family.end(grace)
        self._output.drain()
