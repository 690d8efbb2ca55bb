"""Suites that ask questions and look for the right words: recall by length and depth, and the user's own."""

import re
from collections.abc import Sequence
from random import Random

from sparkserve.base.findings import refuse
from sparkserve.probe.client import user
from sparkserve.probe.examiner import THINKING_TOKENS, Examiner, answer
from sparkserve.probe.quality.material import Question
from sparkserve.probe.quality.scores import Graded
from sparkserve.probe.sizing import Sizer
from sparkserve.probe.workloads import filler

USUAL_LENGTHS = (1024, 4096, 16384, 65536)
USUAL_DEPTHS = (5, 25, 50, 75, 95)
DOORS = ("garden", "cellar", "kitchen", "attic", "garage", "office", "stable", "chapel", "pantry", "tower")
_CODE_TOKENS = 32
_KEPT_CHARACTERS = 2000
# Not inside a word of Latin letters, nor inside a number such as 1,391.5. Some scripts have no spaces.
_LETTER = "[0-9a-z\u00df-\u00f6\u00f8-\u024f]"
_EDGE = rf"(?!(?<={_LETTER}){_LETTER}|(?<=\d)[.,]\d|(?<=\d[.,])\d)"


def holds(text: str, expected: str) -> bool:
    """Whether the text has these words, in any case, and not as part of a longer word or number."""
    words = r"\s+".join(map(re.escape, expected.split()))
    return bool(re.search(f"{_EDGE}{words}{_EDGE}", text, re.IGNORECASE))


def recall_name(length: int, depth: int) -> str:
    return f"{length:,} tokens, at {depth}%"


def _longest(context: int) -> int:
    """The longest prompt that leaves room to think and to answer."""
    return context - min(2048, context // 4)


def recall_lengths(wanted: Sequence[int], context: int | None) -> Sequence[int]:
    """Settle the lengths. The first usual one that does not fit gives way to the longest that does."""
    if context is None:
        return wanted or USUAL_LENGTHS[:2]
    if wanted and max(wanted) > _longest(context):
        message = f"{max(wanted):,} tokens and an answer exceed the server's context of {context:,}"
        fix = f"Give --lengths of {_longest(context):,} at most, or serve with a larger MAX_MODEL_LEN."
        raise refuse("context-exceeded", message, fix)
    return wanted or sorted({min(length, _longest(context)) for length in USUAL_LENGTHS})


def _document(seed: str, codes: dict[int, int], characters: int) -> str:
    sentences = filler("prose", seed, characters).split(". ")
    count = len(sentences)
    for depth, door in sorted(zip(codes, DOORS, strict=False), reverse=True):
        fact = f"Remember this: the code of the {door} door is {codes[depth]}"
        sentences.insert(depth * count // 100, fact)
    return ". ".join(sentences) + "."


def _question(door: str) -> str:
    return f"\n\nWhat is the code of the {door} door?"


async def recall_sizer(examiner: Examiner) -> Sizer:
    async def count(text: str) -> int:
        reply = await examiner.ask(user(text), tokens=1, room=1)
        if not reply.prompt_tokens:
            fix = "Choose another --suite: without a count, no prompt can be sized."
            raise refuse("no-usage", "the server's answer has no `usage`", fix)
        return reply.prompt_tokens

    return await Sizer.calibrate(examiner.client, "prose", count)


async def recall_row(
    examiner: Examiner, sizer: Sizer, length: int, depths: Sequence[int], run: int
) -> list[Graded]:
    """Ask for a code at each depth of one document. The same run gives every server the same codes."""
    seed, context = f"recall {length} {run}", examiner.client.context_tokens
    codes = dict(zip(depths, Random(seed).sample(range(1000, 10000), len(depths)), strict=True))
    characters = await sizer.fit(lambda size: _document(seed, codes, size) + _question(DOORS[0]), length)
    document, row = _document(seed, codes, characters), []
    # Without /tokenize the prompt may have come out a little longer than meant.
    room = THINKING_TOKENS if context is None else (context - length) * 3 // 4
    for depth, door in zip(depths, DOORS, strict=False):
        name = recall_name(length, depth)
        examiner.progress.step(f"recall: {name}")
        reply = await examiner.ask(document + _question(door), tokens=_CODE_TOKENS, room=room)
        if (reply.prompt_tokens or length) < length * 0.7:
            message = f"of about {length:,} tokens the server read {reply.prompt_tokens:,}"
            raise refuse("context-exceeded", message, "The server cuts long prompts. Lower --lengths.")
        found = holds(answer(reply).replace(",", ""), str(codes[depth]))
        row.append(Graded(name=name, scores=[100 * found], seen=examiner.client.quote(answer(reply))))
    return row


async def ask(examiner: Examiner, question: Question, tokens: int) -> Graded:
    examiner.progress.step(f"prompt {question.name}")
    text = answer(await examiner.ask(question.prompt, tokens=tokens))
    scores = [100.0 * holds(text, question.expect)] if question.expect else []
    return Graded(name=question.name, scores=scores, seen=examiner.client.quote(text, _KEPT_CHARACTERS))
