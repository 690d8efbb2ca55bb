"""Run an evaluation's suites one after another. One that fails does not cost the others' results."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparkserve.base.entries import REDACTED, is_secret
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.probe.client import connect
from sparkserve.probe.examiner import Examiner, Failed
from sparkserve.probe.progress import Progress
from sparkserve.probe.quality import answers, tool_bench
from sparkserve.probe.quality.likelihood import score_text
from sparkserve.probe.quality.material import Material, fixed_texts
from sparkserve.probe.quality.scores import Evaluation, Graded, GradedSuite, Passage
from sparkserve.probe.stack import describe
from sparkserve.probe.target import Target

SUITES = ("logprobs", "recall", "tools")
_ANSWER_TOKENS = 512


@dataclass(frozen=True)
class Settings:
    suites: Sequence[str] = ()
    """Empty means the user's own material if there is any, and else all that the model is said to manage."""
    own: Material = field(default_factory=Material)
    runs: int = 1
    scenarios: Sequence[str] = ("standard",)
    lengths: Sequence[int] = ()
    depths: Sequence[int] = answers.USUAL_DEPTHS
    max_tokens: int | None = None
    note: str | None = None


@dataclass
class _Session:
    examiner: Examiner
    settings: Settings
    passages: list[Passage] = field(default_factory=list)
    cases: dict[GradedSuite, dict[str, Graded]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def choose(self) -> list[str]:
        own, able = self.settings.own, self.examiner.client.target.capabilities
        theirs = [name for name, given in (("logprobs", own.texts), ("prompts", own.questions)) if given]
        if chosen := [*self.settings.suites, *theirs]:
            return list(dict.fromkeys(chosen))
        beyond = [name for name in ("recall", "tools") if able is not None and name not in able]
        for name in beyond:
            message = f"the {name} suite was left out: the recipe does not claim `{name}`"
            self.findings.append(warning("suite-skipped", message, f"Give --suite {name} to run it anyway."))
        return [name for name in SUITES if name not in beyond]

    def _add(self, suite: GradedSuite, cases: Iterable[Graded]) -> None:
        known = self.cases.setdefault(suite, {})
        for case in cases:
            earlier = known[case.name].scores if case.name in known else []
            known[case.name] = case.model_copy(update={"scores": earlier + case.scores})

    async def logprobs(self) -> None:
        for text in self.settings.own.texts or fixed_texts():
            self.examiner.progress.step(f"logprobs: {text.name}")
            self.passages.append(await score_text(self.examiner.client, text))

    async def recall(self) -> None:
        settings, examiner = self.settings, self.examiner
        sizer = await answers.recall_sizer(examiner)
        for run in range(settings.runs):
            for length in answers.recall_lengths(settings.lengths, examiner.client.context_tokens):
                self._add("recall", await answers.recall_row(examiner, sizer, length, settings.depths, run))

    async def prompts(self) -> None:
        tokens = self.settings.max_tokens or _ANSWER_TOKENS
        for question in self.settings.own.questions * self.settings.runs:
            self._add("prompts", [await answers.ask(self.examiner, question, tokens)])

    async def tools(self) -> None:
        settings, client, python = self.settings, self.examiner.client, tool_bench.ensure_installed()
        for _ in range(settings.runs):
            run = await tool_bench.run_tools(
                python, client, settings.scenarios, settings.max_tokens, self.examiner.progress
            )
            self.versions["tool-eval-bench"] = run.version
            self._add("tools", run.cases)
            self.findings += [finding for finding in run.findings if finding not in self.findings]

    async def run(self, suite: str) -> None:
        work = {
            "logprobs": self.logprobs,
            "recall": self.recall,
            "prompts": self.prompts,
            "tools": self.tools,
        }
        try:
            await work[suite]()
        except Refusal as refusal:
            self.findings += refusal.findings
        except Failed as failure:
            message = f"the {suite} suite stopped early: {failure.seen}"
            self.findings.append(error("request-failed", message, failure.cause))

    def recorded_settings(self, suites: Sequence[str]) -> dict[str, Any]:
        settings, extra_body = self.settings, self.examiner.client.target.extra_body
        return {
            "suites": suites,
            "runs": settings.runs,
            "scenarios": settings.scenarios if "tools" in suites else None,
            "max_tokens": settings.max_tokens,
            "extra_body": {
                name: REDACTED if is_secret(name) else value for name, value in extra_body.items()
            },
            "note": settings.note,
        }


async def _evaluate(target: Target, settings: Settings, progress: Progress) -> Evaluation:
    async with connect(target) as client:
        examiner = Examiner(client, progress)
        examiner.thinks = examiner.claims("reasoning")
        session = _Session(examiner, settings)
        suites = session.choose()
        if "recall" in suites:
            answers.recall_lengths(settings.lengths, client.context_tokens)  # refuses before time is spent
        stack = await describe(client, session.recorded_settings(suites))
        progress.begin(len(suites))
        try:
            for suite in suites:
                await session.run(suite)
                progress.advance()
        except asyncio.CancelledError:
            fix = "Run it again for the rest."
            session.findings.append(error("interrupted", "the evaluation was interrupted", fix))
    return Evaluation(
        stack=stack | {"versions": stack["versions"] | session.versions},
        passages=session.passages,
        suites={suite: list(cases.values()) for suite, cases in session.cases.items()},
        findings=session.findings,
    )


def evaluate(target: Target, settings: Settings, progress: Progress | None = None) -> Evaluation:
    """Measure the quality of the server's model. What was measured before Ctrl-C or a failure is kept."""
    return asyncio.run(_evaluate(target, settings, progress or Progress()))
