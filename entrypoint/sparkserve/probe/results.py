"""The stored form of a benchmark."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from sparkserve.base.files import decoded
from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.probe.text import excerpt

MAX_FILE_BYTES = 16 * 2**20
MAX_NESTING = 32
Figure = Annotated[float, Field(ge=0, le=1e15)]
SituationKind = Literal["beside", "second-turn"]
_Model = TypeVar("_Model", bound=BaseModel)


class Case(NamedTuple):
    workload: str
    depth: int
    prompt_tokens: int
    concurrency: int

    def __str__(self) -> str:
        depth = f" at depth {self.depth:,}" if self.depth else ""
        return f"{self.workload}, {self.prompt_tokens:,} tokens{depth}, concurrency {self.concurrency}"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Spread(_Stored):
    min: Figure
    max: Figure
    runs: list[Figure]
    """One value a run: the median of its streams."""


class Failure(_Stored):
    run: int
    phase: Literal["warm-up", "context", "cold", "warm"]
    kind: Literal["failed", "short"]
    reason: str
    count: int


class Result(_Stored):
    """The medians of one case. A figure that could not be measured is None."""

    workload: str
    depth: int
    prompt_tokens: int
    output_tokens: int
    concurrency: int
    measured_prompt_tokens: Figure | None = None
    ttft_s: Figure | None = None
    warm_ttft_s: Figure | None = None
    prefill_tok_s: Figure | None = None
    aggregate_prefill_tok_s: Figure | None = None
    decode_tok_s: Figure | None = None
    aggregate_decode_tok_s: Figure | None = None
    cache_hit_rate: Figure | None = None
    warm_cache_hit_rate: Figure | None = None
    spec_acceptance_rate: Figure | None = None
    spec_acceptance_length: Figure | None = None
    client_load: Figure | None = None
    spread: dict[str, Spread]
    requests: int
    """Cold requests sent, of which `failed` and `short` are left out of the figures."""
    failed: int
    short: int
    failures: list[Failure]
    flags: list[str]

    @property
    def case(self) -> Case:
        return Case(self.workload, self.depth, self.prompt_tokens, self.concurrency)


class Situation(_Stored):
    """An answer beside a long prompt, or a long conversation's second turn."""

    kind: SituationKind
    tokens: int
    medians: dict[str, Figure]
    spread: dict[str, Spread]
    failures: list[Failure]

    def __str__(self) -> str:
        if self.kind == "beside":
            return f"beside a prompt of {self.tokens:,} tokens"
        return f"second turn after {self.tokens:,} tokens"


class Benchmark(_Stored):
    format: Literal[1] = 1
    stack: dict[str, JsonValue]
    results: list[Result]
    situations: list[Situation] = []
    findings: list[Finding]

    @property
    def interrupted(self) -> bool:
        return any(finding.code == "interrupted" for finding in self.findings)


def summarise(runs: list[list[float]]) -> tuple[float, Spread]:
    values = [value for run in runs for value in run]
    return median(values), Spread(min=min(values), max=max(values), runs=[median(run) for run in runs])


def _too_deep(value: Any, room: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return room == 0 or any(_too_deep(child, room - 1) for child in children)


def parse_json(data: bytes | str) -> Any:
    """Parse JSON of limited depth. Raises ValueError, also for nesting past the limit."""
    try:
        document = json.loads(data)
        if not _too_deep(document):
            return document
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")


def validated(model: type[_Model], document: dict[str, Any], bad: Callable[..., Refusal]) -> _Model:
    """Turn a stored document into its model. `bad` makes the refusal from a cause, and perhaps a fix."""
    if document.get("format") != 1:
        raise bad(f"its format is {document.get('format')!r}, not 1", "Use the sparkserve that wrote it.")
    try:
        return model.model_validate(document)
    except ValidationError as problem:
        first = problem.errors()[0]
        raise bad(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def load(path: Path) -> Benchmark:
    """Read what `bench --json` printed, or the data at the end of a report."""

    def bad(cause: str, fix: str = "Write one with: sparkserve bench --save FILE") -> Refusal:
        return refuse("bad-benchmark", f"{path} cannot be read as a benchmark: {excerpt(cause)}", fix)

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as problem:
        raise bad(problem.strerror or str(problem)) from None
    if len(data) > MAX_FILE_BYTES:
        raise bad(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
    text = decoded(data, str(path), MAX_FILE_BYTES)
    embedded = re.search(r"^```json *\n(\{.*)", text, re.MULTILINE)
    try:
        document = parse_json(embedded[1] if embedded else text)
    except ValueError as problem:
        raise bad(str(problem)) from None
    if isinstance(document, dict):
        if "suites" in document:
            raise bad("it holds an evaluation", "Compare those with: sparkserve eval compare")
        document = document.get("bench", document)
    if not isinstance(document, dict) or "results" not in document:
        raise bad("it holds no results")
    return validated(Benchmark, document, bad)
