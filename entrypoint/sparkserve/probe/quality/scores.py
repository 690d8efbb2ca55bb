"""The stored form of an evaluation."""

from pathlib import Path
from statistics import mean
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.probe.results import MAX_FILE_BYTES, parse_json, validated
from sparkserve.probe.text import excerpt

GradedSuite = Literal["tools", "recall", "prompts"]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Graded(_Stored):
    """One case: a scenario, a code to recall or a prompt."""

    name: str
    scores: list[Annotated[float, Field(ge=0, le=100)]]
    """One for each run that could be graded."""
    seen: str
    """The last run's answer, or the verdict on it."""


class Passage(_Stored):
    """A text as the model saw it. The lists leave out its first token, which nothing predicts."""

    name: str
    kind: str
    sha256: str
    size_bytes: int = Field(ge=1, le=2**31)
    tokens: list[int] = Field(min_length=1)
    logprobs: list[Annotated[float, Field(ge=-1e9, le=1)]]
    top_tokens: list[int]
    """What the model would have written in each token's place."""

    @model_validator(mode="after")
    def _lists_match(self) -> Self:
        if not len(self.tokens) == len(self.logprobs) == len(self.top_tokens):
            raise ValueError("its lists differ in length")
        return self

    @property
    def loss(self) -> float:
        """The negative log-likelihood of the whole text, in nats."""
        return -sum(self.logprobs)


class Evaluation(_Stored):
    format: Literal[1] = 1
    stack: dict[str, JsonValue]
    passages: list[Passage]
    suites: dict[GradedSuite, list[Graded]]
    findings: list[Finding]

    @property
    def interrupted(self) -> bool:
        return any(finding.code == "interrupted" for finding in self.findings)

    @property
    def is_empty(self) -> bool:
        return not (self.passages or self.suites)


def score(cases: list[Graded]) -> float | None:
    """The mean score of the cases that were graded, out of 100."""
    graded = [mean(case.scores) for case in cases if case.scores]
    return mean(graded) if graded else None


def loss_per_token(passages: list[Passage]) -> float:
    return sum(passage.loss for passage in passages) / sum(len(passage.tokens) for passage in passages)


def load(path: Path) -> Evaluation:
    """Read what `eval --save` wrote."""

    def bad(cause: str, fix: str = "Write one with: sparkserve eval --save FILE") -> Refusal:
        return refuse("bad-evaluation", f"{path} cannot be read as an evaluation: {excerpt(cause)}", fix)

    try:
        document = parse_json(read_text(path, limit=MAX_FILE_BYTES))
    except ValueError as problem:
        raise bad(str(problem)) from None
    if isinstance(document, dict) and "results" in document:
        raise bad("it holds a benchmark", "Compare those with: sparkserve bench compare")
    if not isinstance(document, dict) or "suites" not in document:
        raise bad("it holds no scores")
    return validated(Evaluation, document, bad)
