"""Results as Markdown that reads well in a terminal and can be pasted into a forum."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparkserve.base.findings import Finding
from sparkserve.probe.compare import Change, Comparison, Difference, Judgement
from sparkserve.probe.results import Benchmark, Case, Result, Situation
from sparkserve.probe.smoke import Outcome
from sparkserve.probe.stack import flatten
from sparkserve.probe.tally import FLAGS
from sparkserve.probe.text import excerpt
from sparkserve.protocol.selftest import SelftestResult

HEADINGS = {
    "ttft_s": "cold TTFT s",
    "warm_ttft_s": "warm TTFT s",
    "prefill_tok_s": "prefill tok/s",
    "decode_tok_s": "decode tok/s",
    "aggregate_decode_tok_s": "total decode tok/s",
    "cache_hit_rate": "cold cache hits",
    "warm_cache_hit_rate": "warm cache hits",
    "spec_acceptance_rate": "drafts accepted",
}
_SITUATION_HEADINGS = {
    "decode_tok_s": "decode tok/s",
    "alone_decode_tok_s": "decode alone tok/s",
    "longest_pause_s": "longest pause s",
    "ttft_s": "TTFT s",
    "first_turn_ttft_s": "first turn's TTFT s",
    "cache_hit_rate": "cache hits",
}
_ALWAYS_SHOWN = ("ttft_s", "prefill_tok_s", "decode_tok_s")
_LONGEST_TEXT = 4000


def literal(value: object) -> str:
    """Somebody else's text as a code span, in which nothing is markup."""
    if value is None:
        return "-"
    text = excerpt(value if isinstance(value, str) else json.dumps(value), _LONGEST_TEXT)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " if "`" in text or not text else ""
    return f"{fence}{space}{text}{space}{fence}"


def escape(text: str) -> str:
    """Escape the markup in a sentence that may quote somebody else's text."""
    return re.sub(r"[\\`*\[\]<>&]|(?<!\w)_", r"\\\g<0>", excerpt(text, _LONGEST_TEXT))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[cell.replace("|", "\\|") for cell in row] for row in (headings, *rows)]
    # One long cell should not stretch every row.
    widths = [max(3, min(max(map(len, column)), 44)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def number(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    if metric.endswith("_rate"):
        return f"{value:.0%}"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:,.{decimals}f}"


def with_spread(result: Result | Situation, metric: str) -> str:
    value = result.medians.get(metric) if isinstance(result, Situation) else getattr(result, metric)
    text, spread = number(metric, value), result.spread.get(metric)
    if spread is None or (low := number(metric, spread.min)) == (high := number(metric, spread.max)):
        return text
    return f"{text} ({low}-{high})"


def result_notes(result: Result) -> str:
    counts = {"failed": result.failed, "short": result.short}
    notes = [f"{count} of {result.requests} {kind}" for kind, count in counts.items() if count]
    if others := sum(failure.count for failure in result.failures if failure.phase != "cold"):
        notes.append(f"{others} other requests failed")
    return ", ".join(notes + result.flags)


def _results_table(results: Sequence[Result]) -> str:
    columns = {"workload": [result.workload for result in results]}
    if any(result.depth for result in results):
        columns["depth"] = [f"{result.depth:,}" for result in results]
    columns["prompt"] = [f"{result.prompt_tokens:,}" for result in results]
    columns["streams"] = [str(result.concurrency) for result in results]
    parallel = any(result.concurrency > 1 for result in results)
    for metric, heading in HEADINGS.items():
        measured = any(getattr(result, metric) is not None for result in results)
        if metric in _ALWAYS_SHOWN or (measured and (parallel or not metric.startswith("aggregate"))):
            columns[heading] = [with_spread(result, metric) for result in results]
    if any(notes := [result_notes(result) for result in results]):
        columns["notes"] = notes
    return table(list(columns), zip(*columns.values(), strict=True))


def situations_table(situations: Sequence[Situation]) -> str:
    metrics = [name for name in _SITUATION_HEADINGS if any(name in each.medians for each in situations)]
    rows = [
        (
            f"{each}{' (stopped early)' if each.failures else ''}",
            *(with_spread(each, name) for name in metrics),
        )
        for each in situations
    ]
    return table(("situation", *(_SITUATION_HEADINGS[name] for name in metrics)), rows)


def flag_notes(results: Sequence[Result]) -> list[str]:
    flags = dict.fromkeys(flag for result in results for flag in result.flags)
    return [f"**{flag}**: {FLAGS[flag][0]}." for flag in flags]


def folded(summary: str, text: str) -> str:
    """Text that a forum or GitHub shows after a click."""
    return f"<details><summary>{summary}</summary>\n\n{text}\n\n</details>"


def folded_stack(stack: Mapping[str, Any]) -> str:
    return folded("Stack", _stack_list(stack))


def stack_table(differences: Sequence[Difference]) -> str:
    rows = [(escape(item.name), literal(item.a), literal(item.b)) for item in differences]
    return table(("stack", "A", "B"), rows) if rows else "The stacks are the same."


def verdict_text(judged: Change | Judgement, unit: str = "run") -> str:
    more = judged.more_runs
    return judged.verdict + (
        f"; about {more} more {unit}{'s' * (more > 1)} a side would settle it" if more else ""
    )


def _judged(judged: Change | Judgement) -> tuple[str, str, str]:
    change = "-" if judged.change is None else f"{judged.change:+.1%}"
    return change, "-" if judged.noise is None else f"{judged.noise:.1%}", verdict_text(judged)


def facts_list(facts: Mapping[str, Any]) -> str:
    return "\n".join(f"- {escape(name)}: {literal(value)}" for name, value in flatten(facts).items())


def _stack_list(stack: Mapping[str, Any]) -> str:
    lines = []
    for name, value in stack.items():
        if name == "arguments" and isinstance(value, list):
            lines.append(f"- {name}: {literal(shlex.join(map(str, value)))}")
        elif isinstance(value, Mapping):
            if parts := [f"{escape(part)} {literal(item)}" for part, item in flatten(value).items()]:
                lines.append(f"- {name}: {', '.join(parts)}")
        elif value is not None:
            lines.append(f"- {name}: {literal(value)}")
    return "\n".join(lines)


def benchmark_markdown(benchmark: Benchmark) -> str:
    results = benchmark.results
    parts = ["Nothing was measured."]
    if results:
        parts = [
            _results_table(results),
            f"Median (lowest-highest), {results[0].output_tokens:,} output tokens. Prefill and decode are "
            "per stream, from cold runs. Failed and short requests are left out.",
        ]
    parts += flag_notes(results)
    if benchmark.situations:
        parts.append(situations_table(benchmark.situations))
    return "\n\n".join([*parts, _stack_list(benchmark.stack)])


def comparison_markdown(comparison: Comparison) -> str:
    changes = [
        (
            escape(str(Case(item.workload, item.depth, item.prompt_tokens, item.concurrency))),
            HEADINGS[item.metric],
            number(item.metric, item.a),
            number(item.metric, item.b),
            *_judged(item),
        )
        for item in comparison.changes
    ]
    changes += [
        (
            item.situation,
            _SITUATION_HEADINGS[item.metric],
            number(item.metric, item.a),
            number(item.metric, item.b),
            *_judged(item.judgement),
        )
        for item in comparison.situations
    ]
    parts = [
        stack_table(comparison.stack),
        table(("case", "figure", "A", "B", "change", "noise", "B is"), changes)
        if changes
        else "No case was measured in both.",
    ]
    for side, cases in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
        if cases:
            parts.append(f"Only in {side}: {escape('; '.join(cases))}.")
    return "\n\n".join(parts)


def smoke_markdown(outcomes: Sequence[Outcome]) -> str:
    rows = [(item.check, item.status, escape(item.detail), escape(item.cause or "")) for item in outcomes]
    return table(("check", "result", "seen", "likely cause"), rows)


def selftest_markdown(result: SelftestResult) -> str:
    verdict = f"The self-test of {literal(result.recipe)} {'passed' if result.passed else 'failed'}"
    if not result.checks or result.slowest_request_seconds is None:
        return f"{verdict} before any answer could be checked."
    rows = [
        (
            escape(check.name + (f", {check.counted[1]:,} {check.counted[0]}" if check.counted else "")),
            f"{check.tokens:,}",
            *(f"{figure:.3f}" for figure in (check.error, check.tolerance, check.planted_error)),
            check.fault or "passed",
        )
        for check in result.checks
    ]
    summary = (
        f"{verdict}: {result.model}, on {literal(result.device)}. The boot took "
        f"{sum(result.boot_seconds.values()):.0f} s, "
        f"and the slowest request {result.slowest_request_seconds:.1f} s."
    )
    headings = ("check", "tokens", "error", "tolerance", "with a planted mistake", "result")
    return f"{table(headings, rows)}\n\n{summary}"


def findings_markdown(findings: Iterable[Finding]) -> str:
    return "\n".join(f"- **{item.level}** {escape(item.message)} ({item.code})" for item in findings)
