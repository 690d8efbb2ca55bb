"""Is the server right? Runs the checks that fit what the model is said to do."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sparkserve.probe import checks, pooling_checks, recall, tool_checks
from sparkserve.probe.client import Client, connect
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
# For models that do not chat. These are shown only where they apply.
OTHER_CHECKS: dict[str, tuple[str, _Check]] = {
    "embedding": ("embedding", pooling_checks.embedding),
    "embedding-batch": ("embedding", pooling_checks.embedding_batch),
    "rerank": ("rerank", pooling_checks.rerank),
    "completion": ("completion", pooling_checks.completion),
}
CAPABILITIES = tuple(dict.fromkeys(capability for capability, _ in CHECKS.values()))
ALL_CAPABILITIES = tuple(dict.fromkeys(capability for capability, _ in (CHECKS | OTHER_CHECKS).values()))
_BY_FLAG = {"--tool-call-parser": "tools", "--reasoning-parser": "reasoning"}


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

    @property
    def chats(self) -> bool:
        """Whether the model was checked as one that chats."""
        return not all(outcome.check in OTHER_CHECKS for outcome in self.outcomes)

    def as_json(self) -> dict[str, Any]:
        checks = [vars(outcome) for outcome in self.outcomes]
        return {"format": 1, "model": self.model, "passed": self.passed, "checks": checks}


async def _run(name: str, examiner: Examiner) -> Outcome:
    if examiner.lost:
        return Outcome(name, "skipped", "the server stopped answering")
    examiner.progress.step(name)
    try:
        return Outcome(name, "passed", await (CHECKS | OTHER_CHECKS)[name][1](examiner))
    except Failed as failure:
        return Outcome(name, "failed", failure.seen, failure.cause)
    except Skipped as reason:
        return Outcome(name, "skipped", str(reason))


async def _offered(client: Client, known: KnownModels) -> frozenset[str]:
    """What to try where nobody has said what the model can do."""
    if not await client.has_route("chat/completions"):
        # An embedder also reranks, by cosine, so it is asked first.
        for route, capability in (("embeddings", "embedding"), ("rerank", "rerank")):
            if await client.has_route(route):
                return frozenset({capability})
    flags = client.target.deployment.get("arguments", ())
    parsed = {capability for flag, capability in _BY_FLAG.items() if flag in flags}
    return (known.get(client.model_source or client.model) or frozenset(CAPABILITIES)) | parsed


async def _smoke(
    target: Target, recall_tokens: RecallTokens, progress: Progress, known: KnownModels
) -> Smoke:
    async with connect(target) as client:
        examiner = Examiner(client, progress, recall_tokens)
        examiner.thinks = examiner.claims("reasoning")
        able, source = target.capabilities, "the stated capabilities"
        if able is None:
            able = await _offered(client, known)
            source = "the capabilities in this model's recipes"
        if recall_tokens is not None:
            able |= {"recall"}
        others = {name: row for name, row in OTHER_CHECKS.items() if row[0] in able}
        chosen = others if others and able.isdisjoint(CAPABILITIES) else CHECKS | others
        progress.begin(len(chosen))
        outcomes = []
        for name, (capability, _) in chosen.items():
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
