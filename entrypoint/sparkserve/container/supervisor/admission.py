"""Checks before a boot that the engine fits the free memory, and lowers its share to what is there."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sparkserve.base.console import Notify, format_size
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.container.driver import own_gpu_memory
from sparkserve.container.supervisor.job import Job
from sparkserve.container.supervisor.memory import host_memory
from sparkserve.flags.values import size
from sparkserve.models.footprint import WORKING, process_bytes
from sparkserve.plan.launch import flag_value, with_flag

WEIGHTS_BYTES = "SPARKSERVE_WEIGHTS_BYTES"
"""A job's `prepare` gives this node's part of the weights in this variable, where it is known."""
LOWERED = "share-lowered"

GIB = 1 << 30
_SHORT = "memory-short"
_SHARE = "--gpu-memory-utilization"
_CONTEXT = GIB
"""What vLLM takes of a GPU's own memory before its share begins to count."""
_RISE = GIB // 4
_PATIENCE, _PATIENCE_AFTER_A_BOOT = 2.0, 10.0
"""Seconds without a rise in free memory after which no more is expected back."""


@dataclass(frozen=True)
class Supply:
    free: int
    total: int
    unified: bool


@dataclass(frozen=True)
class Verdict:
    argv: Sequence[str]
    summary: str
    finding: Finding | None = None
    """An error forbids the boot. A warning says that memory is short of the share."""


def measure(env: Mapping[str, str]) -> Supply:
    if own := own_gpu_memory(env):
        return Supply(*own, unified=False)
    return Supply(*host_memory(), unified=True)


def _number(argv: Sequence[str], flag: str, parse: Callable[[str], float]) -> float | None:
    text = flag_value(argv, flag)
    return None if text in (None, "", "None") else parse(str(text))


def judge(job: Job, weights: int | None, supply: Supply) -> Verdict:
    """The command to run with this much memory, or the reason not to."""
    ours = job.memory_check == "fit"
    cache = _number(job.argv, "--kv-cache-memory-bytes", size) if ours else None
    share = _number(job.argv, _SHARE, float) if ours else None
    reserve = job.tunables.host_reserve_gib * GIB if ours and supply.unified else 0
    processes = process_bytes(job.nodes) if supply.unified else _CONTEXT
    parts = {
        "weights": weights,
        "KV cache": cache,
        f"{job.engine.title}'s overhead": processes + WORKING,
        "the host's reserve": reserve,
    }
    needed = sum(part for part in parts.values() if part)
    terms = " + ".join(f"{name} {format_size(part)}" for name, part in parts.items() if part)
    owner = "the host's" if supply.unified else "the GPU's"
    free = f"{format_size(supply.free)} of {owner} {format_size(supply.total)} is free"
    summary = f"Memory: {free}; this node needs at least {format_size(needed)} ({terms})"
    if weights is None:
        summary += ", and weights of unknown size"
    if needed > supply.free:
        smaller = "model or --kv-cache-memory-bytes" if cache else "model"
        remedy = (
            f"Use more nodes, or a smaller {smaller}"
            if needed > supply.total
            else f"Free {format_size(needed - supply.free)} or more: stop what holds memory "
            "(`sparkserve doctor` lists it), then start again"
        )
        message = f"too little memory to boot: {free}, and this node needs {format_size(needed)} ({terms})"
        fix = f"{remedy}. If these figures are wrong for this model, MEMORY_CHECK=0 skips the check."
        return Verdict(job.argv, summary, error(_SHORT, message, fix))
    if share is None:
        return Verdict(job.argv, summary)
    fitting = max(math.floor((supply.free - processes - reserve) / supply.total * 1000), 1) / 1000
    if cache and weights is not None:
        # vLLM then sizes nothing by the share, but still exits unless all of it is free.
        enough = min(share, fitting, math.ceil((weights + cache + WORKING) / supply.total * 1000) / 1000)
        summary += f". With its KV cache's size given, vLLM gets {_SHARE} {enough:g}"
        return Verdict(with_flag(job.argv, _SHARE, f"{enough:g}"), summary)
    if share <= fitting:
        return Verdict(
            job.argv, f"{summary}. Its share of {share:g} ({format_size(share * supply.total)}) fits"
        )
    message = (
        f"GPU_MEMORY_UTILIZATION is lowered from {share:g} to {fitting:g} "
        f"({format_size(fitting * supply.total)}) for this boot: {free}, "
        f"and {job.engine.title}'s processes take {format_size(processes)}"
    )
    if reserve:
        message += f"; the host keeps {format_size(reserve)}"
    fix = "For a larger KV cache, stop what holds memory (`sparkserve doctor` lists it) and start again."
    return Verdict(with_flag(job.argv, _SHARE, f"{fitting:g}"), summary, warning(LOWERED, message, fix))


def settled_verdict(
    job: Job,
    weights: int | None,
    read: Callable[[], Supply],
    *,
    after_a_boot: bool = False,
    early: bool = False,
    wait: Callable[[float], None] = time.sleep,
) -> Verdict:
    """Waits while memory is short but coming back. Raises `Refusal` if too little has come."""
    patience = _PATIENCE_AFTER_A_BOOT if after_a_boot else _PATIENCE
    supply = read()
    best, still = supply.free, 0
    while (verdict := judge(job, weights, supply)).finding and still < patience:
        if early and verdict.finding.level == "warning":
            break
        wait(1)
        supply = read()
        best, still = (supply.free, 0) if supply.free >= best + _RISE else (best, still + 1)
    if verdict.finding and verdict.finding.level == "error":
        raise Refusal(verdict.finding)
    return verdict


def admit(
    job: Job,
    weights: int | None,
    report: Notify,
    *,
    after_a_boot: bool = False,
    early: bool = False,
    wait: Callable[[float], None] = time.sleep,
) -> Sequence[str]:
    """The command for this boot, or `Refusal`. An `early` check, before the download, only refuses."""
    if job.memory_check == "off" or not job.tunables.memory_check:
        return job.argv
    try:
        verdict = settled_verdict(
            job, weights, lambda: measure(job.env), after_a_boot=after_a_boot, early=early, wait=wait
        )
    except Refusal as refusal:
        if job.memory_check == "fit" or refusal.findings[0].code == _SHORT:
            raise
        # Another image may set its driver up in its own command.
        report(
            warning(
                "memory-unchecked", refusal.findings[0].message, f"Nothing, if {job.engine.title} starts."
            )
        )
        return job.argv
    if not early:
        report(verdict.summary)
        if verdict.finding:
            report(verdict.finding)
    return verdict.argv
