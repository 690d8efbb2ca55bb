"""From the replies of one batch to its figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sparkserve.probe.metrics import Counters
from sparkserve.probe.reply import Reply

_MIN_DECODE_S = 1e-3


@dataclass(frozen=True)
class Timing:
    sent_at: float
    first_at: float
    last_at: float
    prompt_tokens: int
    decoded_tokens: int
    """Those that arrived after `first_at`."""

    @property
    def ttft_s(self) -> float:
        return self.first_at - self.sent_at

    @property
    def decode_tok_s(self) -> float | None:
        """Return the tokens decoded a second, or None where the whole answer came at once."""
        seconds = self.last_at - self.first_at
        return self.decoded_tokens / seconds if self.decoded_tokens and seconds >= _MIN_DECODE_S else None


@dataclass(frozen=True)
class Problem:
    kind: Literal["failed", "short"]
    reason: str


def _tokens_at_first_sight(reply: Reply, total: int) -> int:
    """Count the tokens in the first read.

    They were made before the decode clock started, so rates leave them out.
    """
    first = [chunk for chunk in reply.chunks if chunk.at == reply.chunks[0].at]
    counted = first[-1].tokens_so_far
    if counted and counted < total:
        return counted
    share = sum(chunk.characters for chunk in first) / sum(chunk.characters for chunk in reply.chunks)
    later_chunks = len(reply.chunks) - len(first)
    return max(min(max(round(total * share), len(first)), total - later_chunks), 1)


def time_reply(reply: Reply, wanted_tokens: int) -> Timing | Problem:
    if reply.error:
        return Problem("failed", reply.error)
    if not reply.streamed:
        return Problem("failed", "the server sent the answer whole, not as a stream")
    if reply.prompt_tokens is None or reply.completion_tokens is None:
        return Problem("failed", "the stream ended without `usage`, so its tokens cannot be counted")
    if reply.completion_tokens < wanted_tokens:
        return Problem("short", f"{reply.completion_tokens} of {wanted_tokens} tokens")
    if not reply.chunks:
        return Problem("failed", "the stream held no content or reasoning text")
    decoded = reply.completion_tokens - _tokens_at_first_sight(reply, reply.completion_tokens)
    return Timing(reply.sent_at, reply.chunks[0].at, reply.chunks[-1].at, reply.prompt_tokens, decoded)


@dataclass(frozen=True)
class Batch:
    """Requests that were sent together."""

    replies: Sequence[Reply]
    wanted_tokens: int
    counters: Counters
    client_load: float
    """The share of one core that this process used meanwhile."""

    def outcomes(self) -> list[Timing | Problem]:
        return [time_reply(reply, self.wanted_tokens) for reply in self.replies]

    def timings(self) -> list[Timing]:
        return [outcome for outcome in self.outcomes() if isinstance(outcome, Timing)]

    @property
    def whole(self) -> bool:
        return len(self.timings()) == len(self.replies)

    @property
    def prompt_tokens(self) -> int:
        return sum(reply.prompt_tokens or 0 for reply in self.replies)

    @property
    def shared(self) -> bool:
        """Whether the server wrote tokens for somebody else meanwhile."""
        ours = sum(reply.completion_tokens or 0 for reply in self.replies)
        return self.whole and (self.counters.generated_tokens or 0) > ours * 1.05 + len(self.replies)

    @property
    def cached_tokens(self) -> float | None:
        """Count the cached prompt tokens.

        From `usage` where it says, and otherwise from the counters if they are about this batch alone.
        """
        reported = [reply.cached_tokens for reply in self.replies if reply.cached_tokens is not None]
        if reported:
            return sum(reported)
        if self.counters.cache_hits is None or self.shared:
            return None
        return self.counters.cache_hits + (self.counters.external_cache_hits or 0)

    @property
    def cache_hit_rate(self) -> float | None:
        cached, asked = self.cached_tokens, self.prompt_tokens
        return min(cached / asked, 1.0) if cached is not None and asked and self.whole else None


Figures = Iterator[tuple[str, float | None]]


def cold_figures(batch: Batch, context_tokens: float) -> Figures:
    """Return the figures of a batch of new prompts.

    `context_tokens` of each prompt were loaded beforehand.
    """
    timings = batch.timings()
    # A cache holds whole blocks, so the end of the context is read again and belongs in the prefill rate.
    spared = context_tokens
    if batch.cached_tokens is not None:
        spared = min(spared, batch.cached_tokens / len(batch.replies))
    for timing in timings:
        yield "measured_prompt_tokens", max(timing.prompt_tokens - context_tokens, 0)
        yield "ttft_s", timing.ttft_s
        yield "prefill_tok_s", max(timing.prompt_tokens - spared, 0) / timing.ttft_s
        yield "decode_tok_s", timing.decode_tok_s
    yield "client_load", batch.client_load
    if not batch.whole:
        return
    read = max(batch.prompt_tokens - spared * len(timings), 0)
    reading = max(timing.first_at for timing in timings) - min(timing.sent_at for timing in timings)
    yield "aggregate_prefill_tok_s", read / reading
    if all(timing.decode_tok_s for timing in timings):
        writing = max(timing.last_at for timing in timings) - min(timing.first_at for timing in timings)
        yield "aggregate_decode_tok_s", sum(timing.decoded_tokens for timing in timings) / writing
    yield "cache_hit_rate", batch.cache_hit_rate
    counters = batch.counters
    if counters.accepted_tokens is not None and not batch.shared:
        if counters.draft_tokens:
            yield "spec_acceptance_rate", counters.accepted_tokens / counters.draft_tokens
        if counters.drafts:
            yield "spec_acceptance_length", 1 + counters.accepted_tokens / counters.drafts


def warm_figures(batch: Batch) -> Figures:
    for timing in batch.timings():
        yield "warm_ttft_s", timing.ttft_s
    yield "warm_cache_hit_rate", batch.cache_hit_rate
