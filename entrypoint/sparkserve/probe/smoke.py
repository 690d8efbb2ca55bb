"""Is the server right? Runs the checks that fit what the model is said to do."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sparkserve.probe import checks, recall, tool_checks
from sparkserve.probe.client import connect
from sparkserve.probe.examiner import Examiner, Failed, RecallTokens, Skipped
from sparkserve.probe.progress import Progress
from sparkserve.probe.target import Target

_Check = Callable[[Examiner], Awaitable[str]]
KnownModels = Mapping[str, frozenset[str]]

# By name: the capability that each needs. `reasoning` and `tool-markup` also read the answers before them.
CHECKS: dict[str, tuple[str, _Check]] = {
    "known-answers": ("chat", checks.known_answers),
    "knowledge": ("knowledge", checks.knowledge),
    "repetition": ("chat", checks.repetition),
    "streaming": ("chat", checks.streaming),
    "tool-call": ("tools", tool_checks.tool_call),
    "tool-result": ("tools", tool_checks.tool_result),
    "tool-restraint": ("tools", tool_checks.tool_restraint),
    "tool-markup": ("tools", tool_checks.tool_leak),
    "reasoning": ("reasoning", checks.reasoning),
    "json-schema": ("json-schema", checks.json_schema),
    "recall": ("recall", recall.recall),
}
CAPABILITIES = tuple(dict.fromkeys(capability for capability, _ in CHECKS.values()))


@dataclass(frozen=True)
class Outcome:
    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    cause: str | None = None


@dataclass(frozen=True)
class Smoke:
    model: str
    outcomes: list[Outcome]
    server_lost: bool

    @property
    def passed(self) -> bool:
        statuses = {outcome.status for outcome in self.outcomes}
        return "passed" in statuses and "failed" not in statuses

    def as_json(self) -> dict[str, Any]:
        checks = [vars(outcome) for outcome in self.outcomes]
        return {"format": 1, "model": self.model, "passed": self.passed, "checks": checks}


async def _run(name: str, examiner: Examiner) -> Outcome:
    if examiner.lost:
        return Outcome(name, "skipped", "the server stopped answering")
    examiner.progress.step(name)
    try:
        return Outcome(name, "passed", await CHECKS[name][1](examiner))
    except Failed as failure:
        return Outcome(name, "failed", failure.seen, failure.cause)
    except Skipped as reason:
        return Outcome(name, "skipped", str(reason))


async def _smoke(
    target: Target, recall_tokens: RecallTokens, progress: Progress, known: KnownModels
) -> Smoke:
    async with connect(target) as client:
        examiner = Examiner(client, progress, recall_tokens)
        examiner.thinks = examiner.claims("reasoning")
        able, source = target.capabilities, "the stated capabilities"
        if able is None:
            able = known.get(client.model_source or client.model, frozenset(CAPABILITIES))
            source = "the capabilities in this model's recipes"
        if recall_tokens is not None:
            able |= {"recall"}
        progress.begin(len(CHECKS))
        outcomes = []
        for name, (capability, _) in CHECKS.items():
            if capability in able:
                outcomes.append(await _run(name, examiner))
            else:
                outcomes.append(Outcome(name, "skipped", f"`{capability}` is not among {source}"))
            progress.advance()
        return Smoke(client.quote(client.model), outcomes, examiner.lost)


def smoke(
    target: Target,
    recall_tokens: RecallTokens = None,
    progress: Progress | None = None,
    known_models: KnownModels | None = None,
) -> Smoke:
    """Check that the server answers correctly.

    Where the target states no capabilities, `known_models` spares a model the checks beyond it.
    """
    return asyncio.run(_smoke(target, recall_tokens, progress or Progress(), known_models or {}))
