"""The runs of one case, gathered into a result with every reason to doubt it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from sparkserve.base.findings import Finding, error, warning
from sparkserve.probe.results import Case, Failure, Result, summarise
from sparkserve.probe.text import loop
from sparkserve.probe.timing import Batch, Figures, Problem, cold_figures, warm_figures

Phase = Literal["warm-up", "context", "cold", "warm"]

FLAGS = {
    "cold-cache-hit": (
        "a cold run hit the prefix cache, so time to first token and prefill look better than they are",
        "Do not quote them as cold. Look for a proxy that adds a long system prompt or caches answers.",
    ),
    "context-not-cached": (
        "much of the loaded context was read again, so the first token and prefill are not those at depth",
        "Turn prefix caching on, or lower --depth or --concurrency until the contexts fit the KV cache.",
    ),
    "context-unverified": (
        "the server does not say what it had cached; if it read the context again, prefill is too low",
        "Compare with a case whose --prompt-tokens is depth plus prompt, or turn on the server's metrics.",
    ),
    "other-traffic": (
        "the server worked for another client during a run",
        "Stop the other clients and measure again.",
    ),
    "preempted": (
        "the server ran out of KV cache and restarted requests",
        "Lower --concurrency or the prompt size, unless that is what you meant to measure.",
    ),
    "size-off": (
        "the prompts missed the wanted size by more than 5%; the rates use the server's count",
        "See measured_prompt_tokens. A prompt cannot be smaller than the chat template and one request.",
    ),
    "looping": (
        "the output ended in a loop, which speculative decoding guesses too easily",
        "Lower --output-tokens or raise --temperature, and run `sparkserve smoke`.",
    ),
    "buffered": (
        "an answer arrived all at once, so it has no decode rate and its first token came late",
        "Raise --output-tokens, or turn off buffering in the proxy before the server.",
    ),
    "client-busy": (
        "the benchmark itself used over 90% of a core, so it may have been the limit",
        "Lower --concurrency, or run the benchmark on a faster machine.",
    ),
}


@dataclass
class Tally:
    case: Case
    output_tokens: int
    template_tokens: int
    """What all prompts share, and may rightly find in the cache."""
    _runs: dict[str, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    _problems: Counter[tuple[int, Phase, Problem]] = field(default_factory=Counter)
    _flags: set[str] = field(default_factory=set)
    _requests: int = 0

    def add_problem(self, run: int, phase: Phase, problem: Problem) -> None:
        self._problems[run, phase, problem] += 1

    def add_problems(self, run: int, phase: Phase, batch: Batch) -> None:
        for outcome in batch.outcomes():
            if isinstance(outcome, Problem):
                self.add_problem(run, phase, outcome)

    def add_cold(self, run: int, batch: Batch, context_tokens: float) -> None:
        self._requests += len(batch.replies)
        self.add_problems(run, "cold", batch)
        self._add_figures(cold_figures(batch, context_tokens))
        self._flags.update(self._doubts(batch, context_tokens))

    def add_warm(self, run: int, batch: Batch) -> None:
        self.add_problems(run, "warm", batch)
        self._add_figures(warm_figures(batch))

    def _add_figures(self, figures: Figures) -> None:
        values = defaultdict(list)
        for name, value in figures:
            if value is not None:
                values[name].append(value)
        for name, run in values.items():
            self._runs[name].append(run)

    def _doubts(self, batch: Batch, context_tokens: float) -> Iterator[str]:
        if batch.cached_tokens is not None:
            cached = batch.cached_tokens / len(batch.replies)
            # A few characters of the opening can match by chance.
            if cached > context_tokens + self.template_tokens + 4:
                yield "cold-cache-hit"
            if batch.whole and context_tokens - cached > max(context_tokens / 4, self.case.prompt_tokens / 4):
                yield "context-not-cached"
        elif context_tokens:
            yield "context-unverified"
        if batch.shared:
            yield "other-traffic"
        if batch.counters.preemptions:
            yield "preempted"
        if batch.counters.drafts and any(loop(reply.reasoning + reply.content) for reply in batch.replies):
            yield "looping"
        if self.output_tokens > 1 and any(timing.decode_tok_s is None for timing in batch.timings()):
            yield "buffered"
        if batch.client_load > 0.9:
            yield "client-busy"

    def result(self) -> Result:
        summaries = {name: summarise(runs) for name, runs in self._runs.items()}
        medians: dict[str, Any] = {name: middle for name, (middle, _) in summaries.items()}
        flags = set(self._flags)
        wanted = self.case.prompt_tokens
        if abs(medians.get("measured_prompt_tokens", wanted) - wanted) > wanted / 20:
            flags.add("size-off")
        failures = [
            Failure(run=run, phase=phase, kind=problem.kind, reason=problem.reason, count=count)
            for (run, phase, problem), count in self._problems.items()
        ]
        cold = [failure for failure in failures if failure.phase == "cold"]
        return Result(
            **self.case._asdict(),
            **medians,
            output_tokens=self.output_tokens,
            spread={name: spread for name, (_, spread) in summaries.items()},
            requests=self._requests,
            failed=sum(failure.count for failure in cold if failure.kind == "failed"),
            short=sum(failure.count for failure in cold if failure.kind == "short"),
            failures=failures,
            flags=[flag for flag in FLAGS if flag in flags],
        )


def findings_of(result: Result) -> Iterator[Finding]:
    for flag in result.flags:
        yield warning(flag, f"{result.case}: {FLAGS[flag][0]}", FLAGS[flag][1])
    for kind, fix in (
        ("failed", "Read the server's log. For a slow server, raise --timeout."),
        ("short", "The server does not honour ignore_eos or its context is full. Lower --output-tokens."),
    ):
        if failures := [failure for failure in result.failures if failure.kind == kind]:
            phases = Counter[str]()
            for failure in failures:
                phases[failure.phase] += failure.count
            counts = ", ".join(f"{count} {phase}" for phase, count in phases.items())
            message = f"{result.case}: {kind} requests were left out ({counts}). First: {failures[0].reason}"
            level = error if kind == "failed" or result.ttft_s is None else warning
            yield level(f"{kind}-requests", message, fix)
