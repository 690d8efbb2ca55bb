"""The server's own counters, read before and after a batch of requests."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sparkserve.engines.known import ENGINES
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


def samples_of(page: str, names: Collection[str]) -> list[Sample]:
    """Return the finite samples of these metrics of vLLM's, or of another engine's under the same names."""
    others = [item for engine in ENGINES.values() for item in engine.metrics.items() if item[0] in names]
    found = _samples(page, {*names, *(metric.name for _, metric in others)})
    return [sample for sample in found if sample.name in names] + [
        sample._replace(name=name)
        for name, metric in others
        for sample in found
        if sample.name == metric.name and (not metric.modes or sample.labels.get("mode") in metric.modes)
    ]


def _samples(page: str, names: Collection[str]) -> list[Sample]:
    """A page that cannot be parsed has none."""
    wanted = "\n".join(line for line in page.splitlines() if line.startswith(tuple(names)))
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (ValueError, IndexError):
        return []
    return [sample for sample in samples if sample.name in names and math.isfinite(sample.value)]


def parse_counters(page: str) -> Counters:
    """Read the counters, summed over labels so that every engine behind the address counts."""
    totals: dict[str, float] = defaultdict(float)
    for sample in samples_of(page, _COUNTERS):
        totals[_COUNTERS[sample.name]] += sample.value
    return Counters(**totals)


async def read_counters(client: Client) -> Counters:
    page = await client.optional("/metrics")
    return parse_counters(page.decode(errors="replace")) if page else Counters()
