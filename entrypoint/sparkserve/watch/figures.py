"""Turn two readings of a server's `/metrics` into the figures that `top`, `status` and the page show."""

import time
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from sparkserve.probe.metrics import Counters, parse_counters, samples_of

_PROMPT = "vllm:prompt_tokens_total"
_PROMPT_CACHED = "vllm:prompt_tokens_cached_total"
_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_KV_USE = "vllm:kv_cache_usage_perc"
_CACHE_INFO = "vllm:cache_config_info"
_SGLANGS_CAPACITY = "sglang:max_total_num_tokens"


@dataclass(frozen=True)
class Reading:
    """One look at `/metrics`. A value is None where the server does not publish it."""

    at: float
    """Seconds on the monotonic clock."""
    counters: Counters
    prefilled: float | None
    """Prompt tokens that were computed, and not taken from a cache."""
    running: int | None
    waiting: int | None
    kv_use: float | None
    kv_tokens: int | None

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)


@dataclass(frozen=True)
class Figures:
    """Rates are tokens a second over all requests. Shares are from 0 to 1. None means unknown."""

    prefill_tok_s: float | None
    decode_tok_s: float | None
    running: int | None
    waiting: int | None
    kv_use: float | None
    kv_tokens: int | None
    cache_hit_rate: float | None
    """Since the boot."""
    draft_acceptance: float | None
    """Since the boot."""


def parse_reading(page: str, at: float | None = None) -> Reading:
    values: dict[str, list[float]] = defaultdict(list)
    names = (_PROMPT, _PROMPT_CACHED, _RUNNING, _WAITING, _KV_USE, _CACHE_INFO, _SGLANGS_CAPACITY)
    for sample in samples_of(page, names):
        if sample.name != _CACHE_INFO:
            values[sample.name].append(sample.value)
        elif (tokens := sample.labels.get("kv_cache_size_tokens", "")).isdecimal():
            values[_CACHE_INFO].append(int(tokens))

    def total(name: str) -> int | None:
        return round(sum(values[name])) if values[name] else None

    prompt, cached = total(_PROMPT), total(_PROMPT_CACHED)
    return Reading(
        at=time.monotonic() if at is None else at,
        counters=parse_counters(page),
        prefilled=None if prompt is None or cached is None else prompt - cached,
        running=total(_RUNNING),
        waiting=total(_WAITING),
        kv_use=fmean(values[_KV_USE]) if values[_KV_USE] else None,
        kv_tokens=total(_CACHE_INFO) or round(max(values[_SGLANGS_CAPACITY], default=0)) or None,
    )


def figures_between(earlier: Reading, now: Reading) -> Figures:
    def rate(before: float | None, after: float | None) -> float | None:
        # A counter that fell belongs to an engine that restarted.
        if before is None or after is None or after < before or now.at <= earlier.at:
            return None
        return (after - before) / (now.at - earlier.at)

    counters = now.counters
    return Figures(
        prefill_tok_s=rate(earlier.prefilled, now.prefilled),
        decode_tok_s=rate(earlier.counters.generated_tokens, counters.generated_tokens),
        running=now.running,
        waiting=now.waiting,
        kv_use=now.kv_use,
        kv_tokens=now.kv_tokens,
        cache_hit_rate=_share(counters.cache_hits, counters.cache_queries),
        draft_acceptance=_share(counters.accepted_tokens, counters.draft_tokens),
    )


def _share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None
