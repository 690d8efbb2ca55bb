"""Profiles an engine's steps, and shares their kernels out among the groups."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from benchmarks.step.readings import HYPER_CONNECTIONS, MARKER, REST, Reading
from benchmarks.step.results import Group, estimate_microseconds

_BY_NAME = {
    r"mhc_|hc_head|hc_prenorm": HYPER_CONNECTIONS,
    r"mqa_logits|indexer|topKPerRow|top_k_per_row": "Indexer",
    r"flash|sparse_attn|compress|partial_states|(?i:qnorm)|rope|swa|gather_k|topk_indices|mla": "Attention",
    r"": REST,
}


class Kernel(NamedTuple):
    start: float
    microseconds: float
    name: str


class Call(NamedTuple):
    reading: Reading
    microseconds: list[float]


def profile(work: Callable[[], object]) -> list[Kernel]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return sorted(
        Kernel(event.start_ns() / 1e3, event.duration_ns() / 1e3, event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.name().startswith("Mem")
    )


def idle_microseconds(kernels: list[Kernel]) -> float:
    """The time between the first and the last in which none of them ran."""
    idle, now = 0.0, kernels[0].start
    for start, microseconds, _ in kernels:
        idle += max(0, start - now)
        now = max(now, start + microseconds)
    return idle


def calls(kernels: list[Kernel], readings: list[Reading], unwatched: dict[str, int]) -> Iterator[Call]:
    """Each noted call with the kernels between its markers. The other kernels go by their names."""
    marks = [place for place, kernel in enumerate(kernels) if MARKER in kernel.name]
    if len(marks) != 2 * len(readings):
        raise RuntimeError(f"the profile has {len(marks)} markers for {len(readings)} calls")
    outside, others = kernels[: marks[0]], defaultdict(list)
    for reading, begin, end, following in zip(
        readings, marks[::2], marks[1::2], [*marks[2::2], None], strict=True
    ):
        yield Call(reading, [kernel.microseconds for kernel in kernels[begin + 1 : end]])
        outside += kernels[end + 1 : following]
    for _, microseconds, name in outside:
        others[next(_BY_NAME[pattern] for pattern in _BY_NAME if re.search(pattern, name))].append(
            microseconds
        )
    for group in {*others, *unwatched}:
        yield Call(Reading(group, unwatched.get(group, 0), len(others[group])), others[group])


def groups(whole: list[Call], small: list[Call]) -> list[Group]:
    """From one step on the whole GPU, and one on 48 SMs."""
    found = []
    for name in {call.reading.group for call in whole}:
        own, few = ([call for call in step if call.reading.group == name] for step in (whole, small))
        estimates = [estimate_microseconds(each.size, times, each.readers) for each, times in few]
        found.append(
            Group(
                name=name,
                gb=sum(call.reading.size for call in own) / 1e9,
                launches=sum(len(call.microseconds) for call in own),
                ms=sum(sum(call.microseconds) for call in own) / 1e3,
                ms_on_48_sms=sum(sum(call.microseconds) for call in few) / 1e3,
                gb10_estimate_ms=sum(estimates) / 1e3,
            )
        )
    return sorted(found, key=lambda group: -group.gb10_estimate_ms)
