"""The results as Markdown tables."""

from collections.abc import Iterable, Sequence

from benchmarks.moe.fewer_sms import GB10_SMS
from benchmarks.step.configurations import CONFIGURATIONS
from benchmarks.step.results import Product, Step
from sparkserve.probe.limits.budget import GB10_READ_GB_S

_FORK_MS = 80
"""A step of the fork that K2 was published for: 52.47 tok/s at 4.19 tokens a step, as an owner reported."""


def markdown(card: str, steps: Sequence[Step], products: Sequence[Product]) -> str:
    parts = [f"On {card}, with random weights."]
    if steps:
        parts += [_summary(steps), _estimate_note(steps)]
        parts += [f"### {step.configuration}\n\n{_groups(step)}" for step in steps]
    if products:
        parts.append(f"### Packed products on {GB10_SMS} SMs\n\n{_products(products)}")
    return "\n\n".join(parts)


def _summary(steps: Sequence[Step]) -> str:
    by_name = {step.configuration: step for step in steps}

    def beside_baseline(step: Step, field: str, digits: int) -> str:
        value, baseline = getattr(step, field), by_name.get(CONFIGURATIONS[step.configuration].baseline)
        return f"{value:.{digits}f}" + (f" ({value / getattr(baseline, field) - 1:+.1%})" if baseline else "")

    head = ("Configuration", "GB a step", "Experts", "Launches", "Step, ms", "Idle, ms", "Prefill, ms")
    rows = [
        (
            step.configuration,
            f"{step.gb:.3f}",
            f"{step.distinct_experts:g}",
            f"{step.launches:.0f}",
            beside_baseline(step, "step_ms", 2),
            f"{step.idle_ms:.2f}",
            beside_baseline(step, "prefill_ms", 0),
            beside_baseline(step, "gb10_estimate_ms", 1),
        )
        for step in steps
    ]
    return _table((*head, "GB10 estimate, ms"), rows)


def _estimate_note(steps: Sequence[Step]) -> str:
    note = (
        "The last column is an estimate: each kernel takes the longer of its bytes at "
        f"{GB10_READ_GB_S:g} GB/s and its time on {GB10_SMS} SMs of this GPU."
    )
    for step in steps:
        if step.configuration == "k2-off":
            share = step.gb10_estimate_ms / _FORK_MS
            note += f" For k2-off it is {share:.0%} of a fork's reported {_FORK_MS} ms."
    return note


def _groups(step: Step) -> str:
    head = ("Group", "GB", "Launches", "ms", f"ms on {GB10_SMS} SMs", "GB10 estimate, ms")
    rows = [
        (
            each.name,
            f"{each.gb:.3f}",
            f"{each.launches:.0f}",
            *(f"{ms:.2f}" for ms in (each.ms, each.ms_on_48_sms, each.gb10_estimate_ms)),
        )
        for each in step.groups
    ]
    return _table(head, rows)


def _products(products: Sequence[Product]) -> str:
    head = ("Product", "Bits", "A GB10 reads it in, µs", "1 row", "6 rows", "Slowest of 1 to 36", "Share")
    rows = []
    for each in products:
        slowest = max(each.microseconds.values())
        times = (each.read_microseconds, each.microseconds["1"], each.microseconds["6"], slowest)
        share = f"{slowest / each.read_microseconds:.0%}"
        rows.append((each.name, str(each.bits), *(f"{time:.1f}" for time in times), share))
    return _table(head, rows)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|---|" + "--:|" * (len(head) - 1)
    return "\n".join([f"| {' | '.join(head)} |", rule, *(f"| {' | '.join(row)} |" for row in rows)])
