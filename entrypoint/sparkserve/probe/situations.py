"""Waits that a plain benchmark hides: an answer beside a long prompt, and a conversation's second turn."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sparkserve.base.findings import Finding, error
from sparkserve.probe.client import Client
from sparkserve.probe.metrics import read_counters
from sparkserve.probe.progress import Progress
from sparkserve.probe.reply import Chunk, Reply
from sparkserve.probe.results import Failure, Situation, SituationKind, summarise
from sparkserve.probe.sizing import Sizer
from sparkserve.probe.timing import Batch, Problem, time_reply
from sparkserve.probe.workloads import Prompt, nonce

Measured = dict[str, float | None]
SECOND_TURN_TOKENS = 64
"""Room for the second question and the chat template around it."""
_FIRST_TOKENS = 8
_LONGEST_ANSWER = 16384


def _rate(chunks: Sequence[Chunk], start: float, end: float) -> float | None:
    """Tokens a second between two moments. None where the chunks carry no count."""
    before, after = ([chunk for chunk in chunks if chunk.at <= at][-1].tokens_so_far for at in (start, end))
    return None if before is None or after is None or end <= start else (after - before) / (end - start)


def beside_figures(chunks: Sequence[Chunk], start: float, end: float) -> Measured:
    """Describe an answer while another prompt was read, from `start` to `end`."""
    earlier = [chunk.at for chunk in chunks if chunk.at <= start]
    moments = [earlier[-1], *(chunk.at for chunk in chunks if start < chunk.at < end), end]
    return {
        "alone_decode_tok_s": _rate(chunks, earlier[0], earlier[-1]),
        "decode_tok_s": _rate(chunks, start, end),
        "longest_pause_s": max(later - at for at, later in pairwise(moments)),
        "ttft_s": end - start,
    }


@dataclass(frozen=True)
class Stage:
    """What a benchmark has learnt about its server, for running one situation after another."""

    client: Client
    body: Callable[[str, int, str], dict[str, Any]]
    """Makes a streamed request from its text, its output tokens and its cache salt."""
    workload: str
    sizer: Sizer
    output_tokens: int
    progress: Progress

    async def _prompt(self, seed: str, tokens: int, reserve: int) -> str:
        prompt, context = Prompt(self.workload, seed), self.client.context_tokens
        return prompt.text(await self.sizer.fit(prompt.text, tokens, context - reserve if context else None))

    async def beside(self, tokens: int, seed: str) -> Measured | Problem:
        """Send a long prompt while a short one is being answered."""
        long_prompt = await self._prompt(seed, tokens, _FIRST_TOKENS)
        length = min(_LONGEST_ANSWER, (self.client.context_tokens or 4096) * 3 // 4)
        body, watched = self.body(Prompt(self.workload, seed).text(0), length, nonce()), list[Reply]()
        answering = asyncio.create_task(self.client.chat(body, sharing=2, watch=watched.append))
        try:
            while not (answering.done() or (watched and _written(watched[0]) >= self.output_tokens)):
                await asyncio.sleep(0.01)
            if not answering.done():
                long_body = self.body(long_prompt, _FIRST_TOKENS, nonce())
                long_reply = await self.client.chat(long_body, sharing=2, watch=self.progress.watch)
            if answering.done():
                if failure := answering.result().error:
                    return Problem("failed", failure)
                return Problem(
                    "short", "the answer ended before the long prompt was read, which may have queued"
                )
        finally:
            answering.cancel()
            await asyncio.wait([answering])
        timing = time_reply(long_reply, 1)
        if isinstance(timing, Problem):
            return timing
        return beside_figures(watched[0].chunks, timing.sent_at, timing.first_at)

    async def second_turn(self, tokens: int, seed: str) -> Measured | Problem:
        """Have a long prompt answered, then ask again as a chat client does: without the reasoning."""
        text = await self._prompt(seed, tokens, 2 * self.output_tokens + SECOND_TURN_TOKENS)
        body = self.body(text, self.output_tokens, nonce())
        opening = await self.client.chat(body, watch=self.progress.watch)
        if isinstance(first := time_reply(opening, self.output_tokens), Problem):
            return first
        turn = [
            {"role": "assistant", "content": opening.content or "Let me begin."},
            {"role": "user", "content": "Go on, at the same length."},
        ]
        before = await read_counters(self.client)
        reply = await self.client.chat(
            body | {"messages": body["messages"] + turn}, watch=self.progress.watch
        )
        if isinstance(second := time_reply(reply, self.output_tokens), Problem):
            return second
        batch = Batch([reply], self.output_tokens, (await read_counters(self.client)).since(before), 0)
        return {
            "first_turn_ttft_s": first.ttft_s,
            "ttft_s": second.ttft_s,
            "decode_tok_s": second.decode_tok_s,
            "cache_hit_rate": batch.cache_hit_rate,
        }

    async def measure(self, kind: SituationKind, tokens: int, warmup: int, runs: int) -> Situation:
        """Repeat a situation. Runs are numbered from 1, warm-ups from 0 down. A failed one ends it."""
        values, failures = defaultdict(list), []
        for run in range(1 - warmup, runs + 1):
            self.progress.step(
                f"{kind}, {tokens:,} tokens: " + (f"run {run} of {runs}" if run > 0 else "warm-up")
            )
            outcome = await (self.beside if kind == "beside" else self.second_turn)(tokens, f"{kind} {run}")
            self.progress.advance()
            if isinstance(outcome, Problem):
                reason = outcome.reason
                failures.append(
                    Failure(run=max(run, 0), phase="cold", kind=outcome.kind, reason=reason, count=1)
                )
                break
            for name, value in outcome.items():
                if run > 0 and value is not None:
                    values[name].append([value])
        summaries = {name: summarise(each) for name, each in values.items()}
        return Situation(
            kind=kind,
            tokens=tokens,
            medians={name: middle for name, (middle, _) in summaries.items()},
            spread={name: spread for name, (_, spread) in summaries.items()},
            failures=failures,
        )


def findings_of_situation(situation: Situation) -> Iterator[Finding]:
    for failure in situation.failures:
        message = f"{situation}: stopped early: {failure.reason}"
        if failure.kind == "failed":
            yield error("failed-requests", message, "Read the server's log. For a slow one, raise --timeout.")
        else:
            fix = "The server must honour ignore_eos, and have room for two requests (MAX_NUM_SEQS)."
            yield error("short-requests", message, fix)


def _written(reply: Reply) -> int:
    return (reply.chunks[-1].tokens_so_far or len(reply.chunks)) if reply.chunks else 0
