"""The supervisor's descendants: starting them, watching them and leaving none behind."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from sparkserve.container.supervisor.shared_memory import SharedMemory

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_PATIENCE = 60.0
_COMPILERS = ("nvcc", "cicc", "ptxas", "cudafe", "cc1", "ninja", "fatbinary", "nvlink", "clang")
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def adopt_orphans() -> None:
    """Keep every descendant a descendant, even one whose parent dies."""
    if _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become the parent of orphaned processes")


def _detach() -> None:
    """Tie a child to the supervisor instead of the terminal.

    Ctrl-C reaches the supervisor alone, and a supervisor that is killed takes its child along.
    """
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)


class Family:
    """One child and whatever it starts. There is one family at a time, so it is all of our descendants."""

    def __init__(self, pid: int, output: int, handle: subprocess.Popen[bytes] | None = None) -> None:
        self.output = output
        """A pipe with the family's standard output and standard error."""
        self._pid = pid
        self._handle = handle
        self._status: int | None = None
        self._members: list[psutil.Process] = []
        self._shared_memory = SharedMemory()

    @classmethod
    def spawn(cls, argv: Sequence[str], env: Mapping[str, str]) -> "Family":
        reader, writer = os.pipe()
        try:
            child = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, preexec_fn=_detach
            )
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        return cls(child.pid, reader, child)

    @classmethod
    def fork(cls, work: Callable[[], None]) -> "Family":
        """Run `work` in a copy of this process, which must not have started threads yet."""
        reader, writer = os.pipe()
        if pid := os.fork():
            os.close(writer)
            return cls(pid, reader)
        status = 1
        try:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            _detach()
            os.dup2(writer, 1)
            os.dup2(writer, 2)
            work()
            status = 0
        finally:
            os._exit(status)

    def poll(self) -> int | None:
        """The child's exit status, negative for a signal, or None while it runs. Reaps adopted orphans."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._status = os.waitstatus_to_exitcode(ended[1])
                    if self._handle:
                        self._handle.returncode = self._status
        return self._status

    def survey(self) -> list[psutil.Process]:
        """Find the members anew. This reads all of /proc, so the other methods use its last result."""
        self._members = psutil.Process().children(recursive=True)
        return self._members

    def track_shared_memory(self) -> None:
        if self._shared_memory.has_news():
            self._shared_memory.claim(member.pid for member in self.survey())

    def suspended(self) -> str | None:
        """The name of a member that a signal has stopped."""
        for member in self._members:
            with suppress(psutil.Error):
                if member.status() == psutil.STATUS_STOPPED:
                    return f"{member.name()} (pid {member.pid})"
        return None

    def compiling(self) -> bool:
        for member in self.survey():
            with suppress(psutil.Error):
                if member.name().startswith(_COMPILERS):
                    return True
        return False

    def listens_on(self, port: int) -> bool:
        for member in self.survey():
            with suppress(psutil.Error):
                sockets = member.net_connections("tcp")
                if any(each.status == psutil.CONN_LISTEN and each.laddr[1] == port for each in sockets):
                    return True
        return False

    def end(self, grace: float) -> list[int]:
        """Ask, then kill, then remove shared memory. Returns the pids that even SIGKILL did not end."""
        if grace:
            self.track_shared_memory()
            self._signal(signal.SIGCONT)
            if self.poll() is None:
                os.kill(self._pid, signal.SIGTERM)  # vLLM stops its own workers in order.
            deadline = time.monotonic() + grace
            while self.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
        self.track_shared_memory()
        deadline = time.monotonic() + _KILL_PATIENCE
        while self._signal(signal.SIGKILL) and time.monotonic() < deadline:
            time.sleep(0.05)
            self.poll()
        self._shared_memory.remove()
        return [member.pid for member in self._members]

    def _signal(self, number: signal.Signals) -> bool:
        for member in self.survey():
            with suppress(psutil.Error):
                member.send_signal(number)
        return bool(self._members)
