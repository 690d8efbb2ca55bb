"""Run tool-eval-bench, from a lock and an environment of its own."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from sparkserve.base.console import say
from sparkserve.base.files import exclusive, sha256_of
from sparkserve.base.findings import Finding, error, refuse, warning
from sparkserve.base.paths import cache_root
from sparkserve.lock.indexes import pip_settings
from sparkserve.lock.uv import run_uv
from sparkserve.probe.client import Client
from sparkserve.probe.progress import Progress
from sparkserve.probe.quality.scores import Graded

LOCK = Path(__file__).with_name("tool-eval-bench.lock")
SETS = {"standard": [], "short": ["--short"], "hard": ["--hardmode"]}
_FULL_POINTS = 2
_OWN_ANSWER_TOKENS = 16384
"""What the tool asks for, unless it is told otherwise."""
# No proxy is among them, and no TOOL_EVAL_* variable, which could name another server.
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR")


class _Scenario(BaseModel):
    scenario_id: str
    points: Annotated[int, Field(ge=0, le=_FULL_POINTS)]
    summary: str
    raw_log: str

    @property
    def was_attempted(self) -> bool:
        """The tool passes over a scenario that needs a feature which it did not find on the server."""
        return "\nassistant=not attempted\n" not in self.raw_log


class _Scores(BaseModel):
    scenario_results: list[_Scenario]
    excluded_scenarios: list[str] = []


class _Output(BaseModel):
    tool_eval_bench_version: str
    safety_warnings: list[str]
    scores: _Scores


@dataclass(frozen=True)
class ToolRun:
    version: str
    cases: list[Graded]
    findings: list[Finding]


def ensure_installed() -> Path:
    """Install the lock if need be, and return the environment's Python."""
    name = f"{sha256_of(LOCK)[:12]}-{sys.implementation.cache_tag}"
    venv = cache_root() / "tool-eval-bench" / name
    python, done = venv / "bin" / "python", venv / "installed"
    with exclusive(venv.with_name(f"{name}.lock"), "installing tool-eval-bench"):
        if done.exists() and python.exists():
            return python
        say(f"Installing tool-eval-bench into {venv}...")
        if venv.exists():
            shutil.rmtree(venv)
        install = ["pip", "install", f"--python={python}", "--require-hashes", "--no-deps"]
        for arguments in (
            ["venv", "--no-project", f"--python={sys.executable}", str(venv)],
            [*install, "--only-binary=:all:", f"--requirements={LOCK}"],
        ):
            fix = "Check the network and pip's index, or choose --suite logprobs,recall."
            run_uv(
                arguments, pip_settings(), code="tool-bench-install", task="install tool-eval-bench", fix=fix
            )
        done.touch()
    return python


def _new_folder() -> Path:
    """Make a folder for one run's database and transcripts."""
    runs = cache_root() / "tool-eval-bench" / "runs"
    runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=runs))
    (folder / ".env").touch()  # it reads the nearest one, in this folder or any above
    return folder


def _answer_tokens(context: int | None) -> int | None:
    """Return a limit for an answer, where the tool's own would make the server refuse its requests."""
    return context // 4 if context and context < 2 * _OWN_ANSWER_TOKENS else None


def _options(client: Client, scenarios: Sequence[str], max_tokens: int | None) -> list[str]:
    fields = {**client.target.extra_body, **({"max_tokens": max_tokens} if max_tokens else {})}
    return [
        f"--base-url={client.api}",  # without it, the tool scans local ports
        f"--model={client.model}",
        f"--timeout={client.target.timeout_s or 600:g}",
        *("--format=openai", "--no-probe-engine", "--no-warmup", "--parallel=1", "--max-turns=12"),
        *("--seed=42", "--temperature=0", "--json", "--json-file=result.json", "--output-dir=."),
        *([f"--backend-kwargs={json.dumps(fields)}"] if fields else []),
        *SETS.get(scenarios[0], ["--hardmode", "--scenarios", *scenarios]),
    ]


def _event(line: str) -> dict[str, Any]:
    """Read a line of the tool's progress. Its usage errors and crashes are plain text."""
    try:
        event = json.loads(line)
    except ValueError:
        event = None
    return event if isinstance(event, dict) else {"event": "error", "message": line}


async def _execute(argv: Sequence[str], folder: Path, key: str | None, progress: Progress) -> tuple[int, str]:
    """Run the tool, and return its exit status and its last complaint."""
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"HOME": str(folder)}
    process = await asyncio.create_subprocess_exec(
        *argv,
        cwd=folder,
        env=env | ({"TOOL_EVAL_API_KEY": key} if key else {}),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=2**24,
    )
    complaint = ""
    try:
        assert process.stdout
        async for line in process.stdout:
            event = _event(line.decode(errors="replace"))
            if event.get("event") == "scenario_start":
                progress.step(f"tools: {event['scenario_id']}, {event['index'] + 1} of {event['total']}")
            elif event.get("event") == "error":
                complaint = str(event.get("message")).strip() or complaint
        return await process.wait(), complaint
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def _findings(output: _Output, client: Client) -> Iterator[Finding]:
    for text in output.safety_warnings:
        yield warning("tool-safety", client.quote(text, 400), "Read that scenario's transcript.")
    scores, failed = output.scores, []
    for each in (each for each in scores.scenario_results if each.scenario_id in scores.excluded_scenarios):
        if each.was_attempted:
            failed.append(each)
        else:
            message = f"{each.scenario_id} was not run: {client.quote(each.summary, 400)}"
            yield warning("scenario-skipped", message, "Other people's scores may include it.")
    if failed:
        names, first = ", ".join(each.scenario_id for each in failed), client.quote(failed[0].summary, 400)
        message = f"the server failed on {names}, which the score leaves out. The first: {first}"
        yield error("failed-requests", message, "Read its log. For a slow server, raise --timeout.")


async def run_tools(
    python: Path, client: Client, scenarios: Sequence[str], max_tokens: int | None, progress: Progress
) -> ToolRun:
    """Run the scenarios once. `scenarios` is the name of one of `SETS`, or a list of their IDs."""
    folder, findings = _new_folder(), []
    if max_tokens is None and (max_tokens := _answer_tokens(client.context_tokens)):
        message = f"answers were limited to {max_tokens:,} tokens, a quarter of the server's context"
        fix = f"For the usual conditions, serve with a MAX_MODEL_LEN of {2 * _OWN_ANSWER_TOKENS} or more."
        findings.append(warning("answers-limited", message, fix))
    argv = [str(python), "-I", "-m", "tool_eval_bench", *_options(client, scenarios, max_tokens)]
    status, complaint = await _execute(argv, folder, client.target.api_key, progress)
    fix = "Check --scenarios, and that `sparkserve smoke --capabilities tools` reaches the model."
    if status:
        message = f"tool-eval-bench ended with status {status}: {client.quote(complaint, 400)}"
        raise refuse("tool-bench-failed", message, fix)
    try:
        output = _Output.model_validate_json((folder / "result.json").read_bytes())
    except (FileNotFoundError, ValidationError):
        raise refuse("tool-bench-failed", "tool-eval-bench left no scores", fix) from None
    say(f"tool-eval-bench's transcripts are in {folder}")
    excluded = output.scores.excluded_scenarios
    cases = [
        Graded(
            name=each.scenario_id,
            scores=[] if each.scenario_id in excluded else [100 * each.points / _FULL_POINTS],
            seen=client.quote(each.summary, 400),
        )
        for each in output.scores.scenario_results
    ]
    return ToolRun(output.tool_eval_bench_version, cases, [*findings, *_findings(output, client)])
