"""Evaluations and their comparison as Markdown."""

import math
from collections.abc import Iterator, Sequence
from statistics import mean

from sparkserve.probe.markdown import escape, folded_stack, stack_table, table
from sparkserve.probe.quality.compare import Change, Comparison
from sparkserve.probe.quality.scores import Evaluation, Graded, Passage, loss_per_token, score
from sparkserve.probe.text import excerpt


def _mean_score(scores: Sequence[float]) -> str:
    return f"{mean(scores):.0f}" if scores else "-"


def _likelihood(passages: list[Passage]) -> str:
    kinds = {kind: [each for each in passages if each.kind == kind] for kind in (p.kind for p in passages)}
    rows = []
    for kind, group in ({"all text": passages} | (kinds if len(kinds) > 1 else {})).items():
        tokens, loss = sum(len(each.tokens) for each in group), loss_per_token(group)
        first = sum(sum(map(int.__eq__, each.tokens, each.top_tokens)) for each in group)
        perplexity = f"{math.exp(loss):,.2f}" if loss < 20 else "over 400 million"
        rows.append((kind, f"{tokens:,}", f"{loss:.4f}", perplexity, f"{first / tokens:.1%}"))
    return table(("logprobs", "tokens", "loss per token", "perplexity", "top token right"), rows)


def _recall(cases: list[Graded]) -> str:
    rows: dict[str, dict[str, str]] = {}
    for case in cases:
        length, _, depth = case.name.rpartition(", ")
        rows.setdefault(length, {})[depth] = f"{round(sum(case.scores) / 100)} of {len(case.scores)}"
    depths = list(next(iter(rows.values())))
    return table(("codes found", *depths), [(length, *row.values()) for length, row in rows.items()])


def _suite(name: str, cases: list[Graded]) -> Iterator[str]:
    total, graded = score(cases), sum(bool(case.scores) for case in cases)
    yield f"**{name}**: " + ("not graded." if total is None else f"{total:.1f} of 100, on {graded} cases.")
    if name == "recall":
        yield _recall(cases)
    elif short := [case for case in cases if not case.scores or min(case.scores) < 100]:
        rows = [(escape(case.name), _mean_score(case.scores), escape(excerpt(case.seen))) for case in short]
        yield table(("below 100", "score", "seen"), rows)


def evaluation_markdown(evaluation: Evaluation) -> str:
    parts = [_likelihood(evaluation.passages)] if evaluation.passages else []
    parts += [part for name, cases in evaluation.suites.items() for part in _suite(name, cases)]
    return "\n\n".join([*(parts or ["Nothing was measured."]), folded_stack(evaluation.stack)])


def _row(change: Change) -> tuple[str, ...]:
    digits, difference = 4 if change.figure.startswith("loss") else 1, change.b - change.a
    verdict: str = change.verdict
    if change.more_runs:
        verdict += f"; about {change.more_runs:,} more runs a side would settle it"
    if change.times_the_text:
        verdict += f"; about {change.times_the_text:,} times the text would settle it"
    interval = "-"
    if change.noise is not None:
        interval = f"{difference - change.noise:+.{digits}f} to {difference + change.noise:+.{digits}f}"
    figures = (f"{change.a:.{digits}f}", f"{change.b:.{digits}f}", f"{difference:+.{digits}f}")
    return (escape(change.figure), *figures, interval, verdict)


def comparison_markdown(comparison: Comparison) -> str:
    parts = [stack_table(comparison.stack)]
    if comparison.changes:
        parts.append(
            table(("figure", "A", "B", "B - A", "99% interval", "B is"), map(_row, comparison.changes))
        )
    else:
        parts.append("Nothing was scored in both.")
    if top := comparison.top_token:
        interval = ""
        if top.noise:
            interval = f" ({max(top.share - top.noise, 0):.1%} to {min(top.share + top.noise, 1):.1%})"
        parts.append(f"The top token is the same at {top.share:.1%}{interval} of {top.tokens:,} places.")
    if comparison.cases:
        rows = [
            (
                f"{case.suite} {escape(case.name)}",
                *map(_mean_score, (case.a, case.b)),
                *(escape(excerpt(seen)) for seen in (case.seen_a, case.seen_b)),
            )
            for case in comparison.cases
        ]
        parts.append(table(("changed case", "A", "B", "seen in A", "seen in B"), rows))
    if comparison.left_out:
        parts.append(f"Left out: {'; '.join(comparison.left_out)}.")
    return "\n\n".join(parts)
