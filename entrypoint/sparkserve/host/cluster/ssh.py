"""Run shell scripts on the nodes, side by side."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.base.trace import show_command

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_OPTIONS = (
    *("-T", "-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oClearAllForwardings=yes"),
    # A node that is off costs 10 s, and one that falls silent 20 s.
    *("-oConnectTimeout=10", "-oServerAliveInterval=5", "-oServerAliveCountMax=4"),
)
_SSH_FAILED = 255
_BEGIN = b"@@ sparkserve\n"
"""What comes before it is the login shell's chatter."""
_PREAMBLE = f"export LC_ALL=C; echo '{_BEGIN.decode().strip()}'"
_SECTION = re.compile(r"^@@ (.+)\n", re.MULTILINE)


@dataclass(frozen=True)
class Node:
    address: str
    """As the user listed it."""
    host: str
    user: str | None = None
    port: str | None = None
    local: bool = False
    """This machine, which is reached without SSH."""
    options: tuple[str, ...] = ()

    @classmethod
    def parse(cls, address: str, *, local: bool = False) -> "Node":
        user, _, rest = address.rpartition("@")
        host, _, port = rest.partition(":")
        return cls(address, host, user or None, port or None, local)

    @property
    def login(self) -> list[str]:
        """The arguments of `ssh` that name this node."""
        return [
            *(["-p", self.port] if self.port else []),
            f"{self.user}@{self.host}" if self.user else self.host,
        ]

    @property
    def docker_host(self) -> str | None:
        return None if self.local else f"ssh://{self.address}"

    def by_hand(self, command: str) -> str:
        """What the user types to run `command` there."""
        return command if self.local else f"{shlex.join(['ssh', *self.login])} {command}"

    def ssh(self, *options: str) -> list[str]:
        return ["ssh", *_OPTIONS, *self.options, *options, *self.login]

    def label(self, finding: Finding) -> Finding:
        return replace(finding, message=f"{self.address}: {finding.message}")

    def run(self, script: str, timeout: float | None = 120) -> str:
        return self.run_binary(script, timeout).decode(errors="replace")

    def run_binary(self, script: str, timeout: float | None = 120) -> bytes:
        """Run a POSIX script there and return its output. It must end with status 0."""
        text = f"{_PREAMBLE}\n{{\n{script}\n}} </dev/null\n".encode(errors="surrogateescape")
        command = self._command("sh", "-s")
        show_command(command, script)
        try:
            done = subprocess.run(command, input=text, capture_output=True, timeout=timeout)
        except FileNotFoundError:
            raise _no_client() from None
        except subprocess.TimeoutExpired:
            message = f"{self.address} did not answer within {timeout:g} s"
            raise refuse(
                "node-silent", message, f"Check that `{self.by_hand('docker ps')}` returns."
            ) from None
        return self._outcome(done.returncode, done.stdout, done.stderr)

    def feed(self, script: str, blocks: Iterable[bytes]) -> str:
        """Like `run`, for a script of one line that reads `blocks` on its standard input."""
        command = self._command("sh", "-c", f"{_PREAMBLE}; {script}")
        show_command(command)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            # If the pipe breaks, the script has ended, and what it said is the cause.
            with (
                suppress(BrokenPipeError),
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=errors) as process,
            ):
                assert process.stdin
                process.stdin.writelines(blocks)
            status = process.wait()
            output.seek(0)
            errors.seek(0)
            return self._outcome(status, output.read(), errors.read()).decode(errors="replace")

    def _command(self, *words: str) -> list[str]:
        return list(words) if self.local else [*self.ssh(), shlex.join(words)]

    def _outcome(self, status: int, output: bytes, errors: bytes) -> bytes:
        _, began, rest = output.partition(_BEGIN)
        if status == 0 and began:
            return rest
        said = errors.decode(errors="replace").strip()
        if status == _SSH_FAILED and not self.local:
            raise self._ssh_failure(said)
        cause = " ".join(said.split())[-500:] or f"exit status {status}"
        if not began:
            fix = f"Check that `{self.by_hand('sh -c true')}` works for this account."
            raise refuse("node-no-shell", f"{self.address} gives no shell: {cause}", fix)
        fix = "Remove that cause, then run the command again."
        raise refuse("node-failed", f"a command failed on {self.address}: {cause}", fix)

    def _ssh_failure(self, said: str) -> Refusal:
        last = said.splitlines()[-1][:300] if said else "the connection was lost"
        if "IDENTIFICATION HAS CHANGED" in said:
            return refuse(
                "node-host-key",
                f"the SSH host key of {self.address} is not the one in known_hosts",
                f"If the node was reinstalled, `{self.by_hand('true')}` shows how to remove the old key.",
            )
        if "Host key verification failed" in said:
            return refuse(
                "node-host-key",
                f"the SSH host key of {self.address} is not known",
                f"Run `{self.by_hand('true')}` once, and compare the fingerprint before you accept it.",
            )
        if "Permission denied" in said:
            fix = f"Run `{shlex.join(['ssh-copy-id', *self.login])}`, or list the node as USER@HOST."
            return refuse("node-login", f"{self.address} accepts none of your SSH keys: {last}", fix)
        fix = f"Check the name, that the node is on, and that `{self.by_hand('true')}` works."
        return refuse("node-unreachable", f"{self.address} cannot be reached over SSH: {last}", fix)


def _no_client() -> Refusal:
    return refuse("ssh-missing", "the ssh command is not installed", "Install the openssh-client package.")


def client_settings(host: str) -> dict[str, str]:
    """What the user's SSH configuration makes of a name. Opens no connection."""
    command = ["ssh", "-G", host]
    show_command(command)
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise _no_client() from None
    return {key: value for key, _, value in (line.partition(" ") for line in done.stdout.splitlines())}


def section(name: str) -> str:
    """The line of a script that begins a section of its output."""
    return f"printf '\\n@@ %s\\n' {shlex.quote(name)}"


def sections(output: str) -> dict[str, str]:
    _, *parts = _SECTION.split(output)
    return {name: text.strip("\n") for name, text in zip(parts[::2], parts[1::2], strict=True)}


def on_each(work: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result | Refusal]:
    """Do all jobs at once, and return each one's result or refusal, in the jobs' order."""

    def attempt(job: _Job) -> _Result | Refusal:
        try:
            return work(job)
        except Refusal as refusal:
            return refusal

    with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        return list(pool.map(attempt, jobs))


def refusals(results: Iterable[object]) -> list[Finding]:
    return [finding for result in results if isinstance(result, Refusal) for finding in result.findings]


def on_all(work: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Like `on_each`, but once all have ended it raises what any of them refused."""
    results = on_each(work, jobs)
    if findings := refusals(results):
        raise Refusal(*findings)
    return [result for result in results if not isinstance(result, Refusal)]
