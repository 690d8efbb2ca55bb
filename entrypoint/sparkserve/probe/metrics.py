"""The server's own counters, read before and after a batch of requests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from sparkserve.probe.client import Client

_COUNTERS = {
    "vllm:prefix_cache_queries_total": "cache_queries",
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:external_prefix_cache_hits_total": "external_cache_hits",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
    "vllm:generation_tokens_total": "generated_tokens",
    "vllm:num_preemptions_total": "preemptions",
}


@dataclass(frozen=True)
class Counters:
    """The counters of a server's `/metrics`. Each is None where the server does not publish it."""

    cache_queries: float | None = None
    cache_hits: float | None = None
    external_cache_hits: float | None = None
    drafts: float | None = None
    draft_tokens: float | None = None
    accepted_tokens: float | None = None
    generated_tokens: float | None = None
    preemptions: float | None = None

    def since(self, earlier: "Counters") -> "Counters":
        before: Mapping[str, float | None] = vars(earlier)
        # A counter that fell belongs to a server that restarted, and says nothing.
        return Counters(
            **{
                name: now - then
                for name, now in vars(self).items()
                if now is not None and (then := before[name]) is not None and now >= then
            }
        )


def parse_counters(page: str) -> Counters:
    """Read the counters, summed over labels so that every engine behind the address counts."""
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(_COUNTERS)))
    totals: dict[str, float] = {}
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError):
        return Counters()
    for sample in samples:
        if (name := _COUNTERS.get(sample.name)) and math.isfinite(sample.value):
            totals[name] = totals.get(name, 0.0) + sample.value
    return Counters(**totals)


async def read_counters(client: Client) -> Counters:
    page = await client.optional("/metrics")
    return parse_counters(page.decode(errors="replace")) if page else Counters()
