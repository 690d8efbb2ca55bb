"""Run a benchmark: for each case a warm-up, then cold batches, each repeated once warm."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from statistics import mean
from time import perf_counter, process_time
from typing import Any

from sparkserve.base.entries import REDACTED, is_secret
from sparkserve.base.findings import Finding, error, refuse, warning
from sparkserve.probe.client import Client, connect, user
from sparkserve.probe.metrics import read_counters
from sparkserve.probe.progress import Progress
from sparkserve.probe.reply import Reply
from sparkserve.probe.results import Benchmark, Case, Result, Situation, SituationKind
from sparkserve.probe.situations import SECOND_TURN_TOKENS, Stage, findings_of_situation
from sparkserve.probe.sizing import Sizer
from sparkserve.probe.stack import describe
from sparkserve.probe.tally import Phase, Tally, findings_of
from sparkserve.probe.target import Target
from sparkserve.probe.timing import Batch, Problem
from sparkserve.probe.workloads import Prompt, filler, nonce

DEFAULT_PROMPT_TOKENS = (512, 2048)
# More than one, because a reasoning parser swallows the first few.
_WARM_TOKENS = 8
# Strict servers refuse fields that they do not know. The first set that is accepted is used.
_EXTENSIONS = (
    ("ignore_eos", "min_tokens", "continuous_usage_stats", "cache_salt"),
    ("ignore_eos", "continuous_usage_stats", "cache_salt"),
    ("ignore_eos", "min_tokens"),
    ("ignore_eos",),
    (),
    ("max_completion_tokens",),
)


@dataclass(frozen=True)
class Settings:
    prompt_tokens: Sequence[int] = ()
    """Empty means those of `preferred_prompt_tokens` that fit the context."""
    output_tokens: int = 128
    concurrency: Sequence[int] = (1,)
    workloads: Sequence[str] = ("prose",)
    depths: Sequence[int] = (0,)
    runs: int = 3
    warmup: int = 1
    temperature: float | None = None
    note: str | None = None
    preferred_prompt_tokens: Sequence[int] = DEFAULT_PROMPT_TOKENS
    beside: Sequence[int] = ()
    """Sizes of a prompt that arrives during another's answer."""
    second_turn: Sequence[int] = ()
    """Sizes of a conversation that is continued."""

    def situations(self) -> list[tuple[SituationKind, int]]:
        sizes: dict[SituationKind, Sequence[int]] = {"beside": self.beside, "second-turn": self.second_turn}
        return [(kind, size) for kind, each in sizes.items() for size in each]

    def longest_situation(self, context: int) -> int:
        """The largest `beside` or `second_turn` that leaves room for the answers."""
        return context - 2 * self.output_tokens - SECOND_TURN_TOKENS

    def cases(self) -> list[Case]:
        return [
            Case(*case) for case in product(self.workloads, self.depths, self.prompt_tokens, self.concurrency)
        ]

    def within(self, context: int | None) -> "Settings":
        """Return the settings with their prompt sizes settled, or refuse before any time is spent."""
        rest = max(self.depths) + self.output_tokens
        preferred = self.preferred_prompt_tokens
        fitting = [size for size in preferred if context is None or size + rest <= context]
        sizes = self.prompt_tokens or fitting or preferred[:1]
        if context is not None and max(sizes) + rest > context:
            raise refuse(
                "context-exceeded",
                f"depth {max(self.depths):,} + prompt {max(sizes):,} + output {self.output_tokens:,} tokens "
                f"exceed the server's context of {context:,}",
                "Lower --depth, --prompt-tokens or --output-tokens, or serve with a larger MAX_MODEL_LEN.",
            )
        longest = max([*self.beside, *self.second_turn], default=0)
        if context is not None and longest and longest > self.longest_situation(context):
            message = f"{longest:,} tokens and two answers exceed the server's context of {context:,}"
            fix = "Lower --beside, --second-turn or --output-tokens, or serve with a larger MAX_MODEL_LEN."
            raise refuse("context-exceeded", message, fix)
        return replace(self, prompt_tokens=sizes)


@dataclass(frozen=True)
class _Request:
    text: str
    salt: str
    context: str
    characters: int


class _Stop(Exception):
    """The server is gone, and later cases would only wait."""


@dataclass
class _Session:
    client: Client
    settings: Settings
    progress: Progress
    extensions: Sequence[str] = ()
    template_tokens: int = 0
    sizers: dict[str, Sizer] = field(default_factory=dict)

    def _body(self, text: str, tokens: int, salt: str) -> dict[str, Any]:
        values = {"ignore_eos": True, "min_tokens": tokens, "cache_salt": salt}
        body: dict[str, Any] = {name: value for name, value in values.items() if name in self.extensions}
        body["max_completion_tokens" if "max_completion_tokens" in self.extensions else "max_tokens"] = tokens
        options = {"include_usage": True}
        if "continuous_usage_stats" in self.extensions:
            options["continuous_usage_stats"] = True
        if self.settings.temperature is not None:
            body["temperature"] = self.settings.temperature
        return {"messages": user(text), "stream": True, "stream_options": options, **body}

    async def _trial(self, text: str) -> Reply:
        """Send a trial request, up to three times: one stray failure is no reason to measure nothing."""
        for _ in range(3):
            reply = await self.client.chat(self._body(text, 1, nonce()))
            if (not reply.error and reply.prompt_tokens) or reply.lost or 400 <= (reply.status or 0) < 500:
                break
        return reply

    @staticmethod
    def _counted(reply: Reply) -> int:
        if reply.error:
            fix = "Read the server's log. `sparkserve smoke` checks the server step by step."
            raise refuse("request-failed", f"a trial request failed: {reply.error}", fix)
        if not reply.prompt_tokens:
            fix = "Use a server that honours stream_options.include_usage. Chunks are not tokens."
            raise refuse(
                "no-usage", "the server's stream carries no `usage`, so tokens cannot be counted", fix
            )
        return reply.prompt_tokens

    async def _count(self, text: str) -> int:
        return self._counted(await self._trial(text))

    async def prepare(self) -> None:
        self.progress.step("sizing prompts")
        for self.extensions in _EXTENSIONS:
            reply = await self._trial(nonce()[:4])
            if reply.status not in (400, 422):
                break
        self.template_tokens = self._counted(reply)
        for workload in self.settings.workloads:
            self.sizers[workload] = await Sizer.calibrate(self.client, workload, self._count)

    async def _request(self, case: Case, seed: str) -> _Request:
        sizer, context = self.sizers[case.workload], ""
        if case.depth:
            opening = nonce()

            def context_text(characters: int) -> str:
                return f"{opening} {filler(case.workload, f'{seed} context', characters)}\n\n"

            context = context_text(await sizer.fit(context_text, case.depth))
        prompt = Prompt(case.workload, seed, context)
        limit = self.client.context_tokens
        ceiling = limit - self.settings.output_tokens if limit else None
        characters = await sizer.fit(prompt.text, case.depth + case.prompt_tokens, ceiling, len(context))
        return _Request(prompt.text(characters), nonce(), context, len(context) + characters)

    async def _send(self, requests: Sequence[_Request], tokens: int, label: str) -> Batch:
        self.progress.step(label)
        bodies = [self._body(request.text, tokens, request.salt) for request in requests]
        before = await read_counters(self.client)
        started, used = perf_counter(), process_time()
        replies = await asyncio.gather(
            *(self.client.chat(body, sharing=len(bodies), watch=self.progress.watch) for body in bodies)
        )
        # Over a very short batch the share of a core means nothing.
        load = (process_time() - used) / max(perf_counter() - started, 0.25)
        return Batch(replies, tokens, (await read_counters(self.client)).since(before), load)

    async def _run(self, tally: Tally, run: int) -> None:
        """Do one run of a case. Runs are numbered from 1, warm-ups from 0 down."""
        case, settings = tally.case, self.settings
        label = f"{case}: " + (f"run {run} of {settings.runs}" if run > 0 else "warm-up")
        requests = [await self._request(case, f"{case} {run} {stream}") for stream in range(case.concurrency)]
        context_tokens = 0.0
        if case.depth:
            contexts = [replace(request, text=request.context) for request in requests]
            loaded = await self._send(contexts, 1, f"{label}, loading the context")
            if not _record_errors(tally, run, "context", loaded):
                return
            context_tokens = mean(reply.prompt_tokens or case.depth for reply in loaded.replies)
        cold = await self._send(requests, settings.output_tokens, label)
        sizes = [
            (sent.characters, got.prompt_tokens) for sent, got in zip(requests, cold.replies, strict=True)
        ]
        if counted := [(characters, tokens) for characters, tokens in sizes if tokens]:
            self.sizers[case.workload].learn(*(round(mean(column)) for column in zip(*counted, strict=True)))
        if run <= 0:
            _record_errors(tally, run, "warm-up", cold)
            return
        tally.add_cold(run, cold, context_tokens)
        _stop_if_lost(cold)
        # Only a prompt that was read to its end can be in the cache.
        if read := [request for request, reply in zip(requests, cold.replies, strict=True) if reply.chunks]:
            warm = await self._send(read, min(_WARM_TOKENS, settings.output_tokens), f"{label}, warm")
            tally.add_warm(run, warm)
            _stop_if_lost(warm)

    async def measure(self, case: Case, results: list[Result]) -> None:
        """Measure one case and add it to `results`, even if it is left half done."""
        tally = Tally(case, self.settings.output_tokens, self.template_tokens)
        try:
            for run in range(1 - self.settings.warmup, self.settings.runs + 1):
                await self._run(tally, run)
                self.progress.advance()
        finally:
            result = tally.result()
            if result.requests or result.failures:
                results.append(result)

    def stage(self) -> Stage:
        workload, tokens = self.settings.workloads[0], self.settings.output_tokens
        return Stage(self.client, self._body, workload, self.sizers[workload], tokens, self.progress)

    def recorded_settings(self) -> dict[str, Any]:
        settings = asdict(self.settings)
        for name in ("preferred_prompt_tokens", "beside", "second_turn"):
            del settings[name]
        extra_body = self.client.target.extra_body
        return settings | {
            "extra_body": {
                name: REDACTED if is_secret(name) else value for name, value in extra_body.items()
            },
            "request_extensions": self.extensions,
            "sized_by": "tokenize" if all(sizer.exact for sizer in self.sizers.values()) else "usage",
        }

    def caveats(self) -> Iterator[Finding]:
        if "ignore_eos" not in self.extensions:
            yield warning(
                "length-not-forced",
                "the server refuses ignore_eos, so answers may end early",
                "If requests come out short, lower --output-tokens.",
            )


def _stop_if_lost(batch: Batch) -> None:
    if all(reply.lost for reply in batch.replies):
        raise _Stop(batch.replies[0].error)


def _record_errors(tally: Tally, run: int, phase: Phase, batch: Batch) -> bool:
    """Record the errors of a batch that is not measured, and return whether every request came through."""
    errors = [reply.error for reply in batch.replies if reply.error]
    for reason in errors:
        tally.add_problem(max(run, 0), phase, Problem("failed", reason))
    _stop_if_lost(batch)
    return not errors


async def _bench(target: Target, settings: Settings, progress: Progress) -> Benchmark:
    async with connect(target) as client:
        session = _Session(client, settings.within(client.context_tokens), progress)
        cases = session.settings.cases()
        progress.begin((len(cases) + len(settings.situations())) * (settings.warmup + settings.runs))
        await session.prepare()
        stack = await describe(client, session.recorded_settings())
        results: list[Result] = []
        situations: list[Situation] = []
        findings = list(session.caveats())
        try:
            for case in cases:
                await session.measure(case, results)
            for kind, size in settings.situations():
                situations.append(await session.stage().measure(kind, size, settings.warmup, settings.runs))
        except _Stop as stop:
            fix = "Read the server's log. For a slow server, raise --timeout."
            findings.append(error("server-lost", f"the benchmark stopped early: {stop}", fix))
        except asyncio.CancelledError:
            findings.append(
                error("interrupted", "the benchmark was interrupted", "Run it again for the rest.")
            )
    findings += [finding for result in results for finding in findings_of(result)]
    findings += [finding for situation in situations for finding in findings_of_situation(situation)]
    return Benchmark(stack=stack, results=results, situations=situations, findings=findings)


def bench(target: Target, settings: Settings, progress: Progress | None = None) -> Benchmark:
    """Measure the server's speed.

    What was measured before Ctrl-C or a dead server is kept, beside a finding that says so.
    """
    return asyncio.run(_bench(target, settings, progress or Progress()))
