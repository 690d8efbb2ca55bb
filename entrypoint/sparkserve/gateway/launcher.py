"""Have the launcher fetch, start, stop and explain a model, each time in a process of its own.

A start then outlives the gateway, and its memory and its work stay out of the requests' way.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.findings import Finding, Refusal, has_errors, refuse
from sparkserve.gateway.record import gateway_folder
from sparkserve.plan.launch import Plan
from sparkserve.protocol.state import parse_findings

OWN_COMMAND = (sys.executable, "-P", "-m", "sparkserve")
_POLL = 0.05
_LOG_LINES = 300
_LAST_BYTES = 16 << 10


@dataclass(frozen=True)
class Launcher:
    plan: Callable[[str], Plan]
    """Plans a recipe as `run` with `words` would."""
    words: Sequence[str] = ()
    """For every `run`."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values of the `-e NAME` among `words`, which would show in `ps`."""

    async def fetch(self, name: str, reference: str) -> None:
        """Get the image and the weights."""
        _output_of(name).unlink(missing_ok=True)
        await self._run(name, reference, "--build-only", "--download-only")

    async def start(self, name: str, reference: str, port: int) -> None:
        """Start a model on loopback, and return once it answers."""
        await self._run(name, reference, "-d", f"--port={port}", "-eBIND_ADDRESS=127.0.0.1")

    async def stop(self, name: str) -> None:
        await self._call(name, "stop", name)

    async def boot_log(self, name: str) -> tuple[str, list[Finding]]:
        """Return the end of the last boot's log, and what the whole of it shows."""
        text, explained = await asyncio.gather(
            self._call(None, "logs", name, f"--tail={_LOG_LINES}"),
            self._call(None, "logs", name, "--json", "--explain"),
        )
        return text, _findings_in(explained)

    async def _run(self, name: str, reference: str, *words: str) -> None:
        await self._call(name, "run", reference, *self.words, *words, "--json")

    async def _call(self, logged_as: str | None, *words: str) -> str:
        """Run a command and return its output, or raise its refusal. Cancelling this interrupts it."""
        with (
            tempfile.TemporaryFile(dir=gateway_folder()) as output,
            _output_of(logged_as).open("a+b") if logged_as else tempfile.TemporaryFile() as messages,
        ):
            begin = messages.tell()
            process = subprocess.Popen(
                [*OWN_COMMAND, *words],
                env={**os.environ, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=messages,
                start_new_session=True,
            )
            try:
                await _ending(process)
            except asyncio.CancelledError as cancellation:
                if BY_REQUEST in cancellation.args and process.poll() is None:
                    os.killpg(process.pid, signal.SIGINT)
                    await _ending(process)
                raise
            output.seek(0)
            printed = output.read().decode(errors="replace")
            if process.returncode == 0:
                return printed
            if "--json" in words and has_errors(findings := _findings_in(printed)):
                raise Refusal(*findings)
            messages.seek(begin)
            said = messages.read().decode(errors="replace").strip()[-1000:]
        message = f"`sparkserve {words[0]} {words[1]}` ended with status {process.returncode}: {said}"
        raise refuse("launcher-failed", message, "Run that command in a terminal to see all that it says.")


BY_REQUEST = "by request"
"""The message of a cancellation that is meant for the command too. At the gateway's own end it carries on."""


async def _ending(process: "subprocess.Popen[bytes]") -> None:
    # asyncio's own subprocesses are killed when their loop closes.
    while process.poll() is None:
        await asyncio.sleep(_POLL)


def _findings_in(printed: str) -> list[Finding]:
    return parse_findings(json.loads(printed)["findings"]) if printed.rstrip().endswith("}") else []


def _output_of(name: str) -> Path:
    return gateway_folder() / f"launcher-{name}.log"


def launcher_output(name: str) -> str:
    """Return the end of what the launcher has said since this model was last asked for."""
    try:
        with _output_of(name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
