"""Two evaluations side by side: each difference with its interval, and the cases that changed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sparkserve.probe.compare import Difference, stack_differences, t_99, times_as_many
from sparkserve.probe.quality.scores import Evaluation, Graded, Passage

Verdict = Literal["better", "worse", "the same", "within noise", "too few cases"]
# The order in which a GPU adds moves a likelihood a little, and may do so in one direction throughout.
_SMALLEST_LOSS_CHANGE = 0.001


@dataclass(frozen=True)
class Change:
    figure: str
    a: float
    b: float
    noise: float | None
    """Half the width of the 99% interval around `b - a`."""
    verdict: Verdict
    more_runs: int | None = None
    """On each side, to settle a difference of this size."""
    times_the_text: int | None = None
    """The same for a likelihood, which another run would only repeat."""


@dataclass(frozen=True)
class Agreement:
    tokens: int
    share: float
    noise: float | None


@dataclass(frozen=True)
class ChangedCase:
    suite: str
    name: str
    a: list[float]
    b: list[float]
    seen_a: str
    seen_b: str


@dataclass(frozen=True)
class Comparison:
    stack: list[Difference]
    changes: list[Change]
    top_token: Agreement | None
    cases: list[ChangedCase]
    left_out: list[str]


def _rate(amounts: Sequence[float], sizes: Sequence[int]) -> tuple[float, float | None]:
    """Return the total amount over the total size, and its noise when each pair is one observation."""
    rate, count = sum(amounts) / sum(sizes), len(sizes)
    if count < 2:
        return rate, None
    squares = sum((amount - rate * size) ** 2 for amount, size in zip(amounts, sizes, strict=True))
    return rate, t_99(count - 1) * math.sqrt(squares * count / (count - 1)) / sum(sizes)


def _verdict(gain: float, noise: float | None) -> Verdict:
    if noise is None:
        return "too few cases"
    if abs(gain) > noise:
        return "better" if gain > 0 else "worse"
    return "within noise"


def _loss_change(kind: str, pairs: Sequence[tuple[Passage, Passage]], by_token: bool) -> Change:
    """Compare by passage, since the tokens of one passage are not independent."""
    sizes = [len(a.tokens) if by_token else a.size_bytes for a, _ in pairs]
    before, after = (sum(pair[side].loss for pair in pairs) / sum(sizes) for side in (0, 1))
    difference, chance = _rate([b.loss - a.loss for a, b in pairs], sizes)
    figure, floor = f"loss per {'token' if by_token else 'byte'}, {kind}", _SMALLEST_LOSS_CHANGE * before
    if all(a.logprobs == b.logprobs for a, b in pairs):
        return Change(figure, before, after, floor, "the same")
    noise = None if chance is None else max(chance, floor)
    verdict = _verdict(-difference, noise)
    unsettled = verdict == "within noise" and noise and abs(difference) > floor
    more = math.ceil(times_as_many(difference, noise)) if unsettled and noise else None
    return Change(figure, before, after, noise, verdict, times_the_text=more)


def _loss_changes(pairs: Sequence[tuple[Passage, Passage]], by_token: bool) -> Iterator[Change]:
    yield _loss_change("all text", pairs, by_token)
    if len(kinds := dict.fromkeys(a.kind for a, _ in pairs)) > 1:
        for kind in kinds:
            yield _loss_change(kind, [(a, b) for a, b in pairs if a.kind == kind], by_token)


def _agreement(pairs: Sequence[tuple[Passage, Passage]]) -> Agreement:
    agreed = [sum(map(int.__eq__, a.top_tokens, b.top_tokens)) for a, b in pairs]
    sizes = [len(a.tokens) for a, _ in pairs]
    return Agreement(sum(sizes), *_rate(agreed, sizes))


def _score_change(suite: str, cases: Sequence[tuple[Graded, Graded]]) -> Change | None:
    """Pair each run of a case with the other side's. Like servers differ by nothing on average."""
    runs = [list(zip(a.scores, b.scores, strict=False)) for a, b in cases]
    if not (pairs := [pair for case in runs for pair in case]):
        return None
    before, after = (sum(pair[side] for pair in pairs) / len(pairs) for side in (0, 1))
    difference, noise = _rate([b - a for a, b in pairs], [1] * len(pairs))
    figure = f"{suite} score"
    if all(a == b for a, b in pairs):
        return Change(figure, before, after, None, "the same")  # no spread, so no interval can be estimated
    if noise == 0 and 2 * 0.5 ** len(pairs) > 0.01:
        noise = None  # so few tosses of a coin may well all fall alike
    verdict, done, more = _verdict(difference, noise), max(map(len, runs)), None
    if verdict == "within noise" and noise and abs(difference) > 1e-9:
        more = max(1, math.ceil(done * times_as_many(difference, noise)) - done)
    return Change(figure, before, after, noise, verdict, more_runs=more)


def _has_changed(a: Graded, b: Graded) -> bool:
    if a.scores and b.scores:
        return not math.isclose(sum(a.scores) / len(a.scores), sum(b.scores) / len(b.scores))
    return (a.scores, a.seen) != (b.scores, b.seen)


def _unmatched(what: str, counts: tuple[int, int], matched: int) -> Iterator[str]:
    for side, count in zip("AB", counts, strict=True):
        if count > matched:
            yield f"{what} that only {side} has: {count - matched}"


def compare(a: Evaluation, b: Evaluation) -> Comparison:
    by_hash = {passage.sha256: passage for passage in b.passages}
    texts = [(passage, by_hash[passage.sha256]) for passage in a.passages if passage.sha256 in by_hash]
    by_token = all(first.tokens == second.tokens for first, second in texts)
    changes = list(_loss_changes(texts, by_token)) if texts else []
    left_out = list(_unmatched("texts", (len(a.passages), len(b.passages)), len(texts)))
    if not by_token:
        left_out.append("the top token, because the tokenizers differ")
    changed = []
    for suite in a.suites | b.suites:
        in_a, in_b = ({case.name: case for case in side.suites.get(suite, ())} for side in (a, b))
        cases = [(case, in_b[name]) for name, case in in_a.items() if name in in_b]
        changes += filter(None, [_score_change(suite, cases)])
        changed += [
            ChangedCase(suite, first.name, first.scores, second.scores, first.seen, second.seen)
            for first, second in cases
            if _has_changed(first, second)
        ]
        left_out += _unmatched(f"{suite} cases", (len(in_a), len(in_b)), len(cases))
        if spare := sum(abs(len(first.scores) - len(second.scores)) for first, second in cases):
            left_out.append(f"runs of {suite} cases that the other side lacks: {spare}")
    top_token = _agreement(texts) if texts and by_token else None
    return Comparison(stack_differences(a.stack, b.stack), changes, top_token, changed, left_out)
