"""How the ranks' supervisors talk. vLLM does not notice a dead rank, so they do.

Each worker keeps sending the head its status and gets the present instruction back: one line of JSON each
way, on a new connection. Both describe a state and not an event, so a lost message or a restarted end needs
no repair. An instruction can only start or stop the command that the worker already has.
"""

import socket
import socketserver
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from sparkserve.base.findings import Finding, refuse
from sparkserve.container.supervisor.job import Failure, Job

_MAX_MESSAGE = 256 << 10
_TIMEOUT = 5.0


class WorkerStatus(BaseModel, frozen=True):
    """What a worker reports to the head."""

    format: Literal[1] = 1
    cluster: tuple[str, str, int]
    rank: int
    activity: Literal["preparing", "idle", "running", "refused"]
    boot: str = ""
    """The boot that it runs, or ran last."""
    failure: Failure | None = None
    warnings: tuple[Finding, ...] = ()
    late_compiles: int = 0
    """How often its present engine has logged a compile while serving."""


class Instruction(BaseModel, frozen=True):
    """What the head tells its workers to do."""

    format: Literal[1] = 1
    action: Literal["wait", "boot", "serve", "give-up", "stranger"]
    boot: str = ""
    findings: tuple[Finding, ...] = ()


def cluster_of(job: Job) -> tuple[str, str, int]:
    """Return what identifies this start, which keeps out a rank that is left over from another."""
    return job.recipe, job.launch_id, job.nodes


def beat(job: Job) -> float:
    """Return the seconds between two reports of a worker."""
    return min(1.0, job.tunables.peer_silence / 20)


class HeadLink(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, job: Job) -> None:
        self.instruction = Instruction(action="wait")
        self.heard: dict[int, tuple[float, WorkerStatus]] = {}
        """Each rank's last report, and when it came."""
        self._job = job
        try:
            self.address_family, _, _, _, address = socket.getaddrinfo(job.master_address, job.peer_port)[0]
            super().__init__(address[:2], socketserver.BaseRequestHandler)  # type: ignore[arg-type]
        except OSError as problem:
            raise refuse(
                "peer-port",
                f"cannot listen for the other nodes on {job.master_address} port {job.peer_port}: "
                f"{problem.strerror}",
                "Bring the link up, or set MASTER_PORT in .env so that it and the next port are free.",
            ) from problem
        threading.Thread(target=self.serve_forever, args=(60,), name="link", daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        request.settimeout(_TIMEOUT)
        # Anything but a report is some other program's mistake, and a worker sends its report again.
        with suppress(OSError, ValidationError), request.makefile("rb") as stream:
            report = WorkerStatus.model_validate_json(stream.readline(_MAX_MESSAGE))
            instruction = Instruction(action="stranger")
            if report.cluster == cluster_of(self._job) and 0 < report.rank < self._job.nodes:
                self.heard[report.rank] = time.monotonic(), report
                instruction = self.instruction
            request.sendall(instruction.model_dump_json().encode() + b"\n")


class WorkerLink:
    def __init__(self, job: Job, report: Callable[[], WorkerStatus]) -> None:
        self.heard: tuple[float, Instruction] | None = None
        """The head's last instruction, and when it came."""
        self.trouble = "no answer yet"
        self._job = job
        self._report = report
        self._turn = threading.Lock()
        threading.Thread(target=self._run, name="link", daemon=True).start()

    def _run(self) -> None:
        while True:
            self.exchange()
            time.sleep(beat(self._job))

    def exchange(self) -> None:
        address = self._job.master_address, self._job.peer_port
        timeout = min(_TIMEOUT, self._job.tunables.peer_silence / 2)
        with self._turn:
            try:
                with socket.create_connection(address, timeout) as head, head.makefile("rb") as stream:
                    head.sendall(self._report().model_dump_json().encode() + b"\n")
                    instruction = Instruction.model_validate_json(stream.readline(_MAX_MESSAGE))
            except OSError as problem:
                self.trouble = problem.strerror or str(problem)
            except ValidationError:
                self.trouble = "what listens there is not this version's supervisor"
            else:
                if instruction.action == "stranger":
                    self.trouble = "the supervisor there belongs to another start"
                else:
                    self.heard = time.monotonic(), instruction


# Earlier names.
Order = Instruction
Report = WorkerStatus
