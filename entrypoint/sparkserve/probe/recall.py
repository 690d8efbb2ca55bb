"""Recall from a long prompt.

Sparse attention reads every token of a prompt up to 2,048, so a broken indexer shows only past that.
"""

from random import Random

from sparkserve.probe.client import user
from sparkserve.probe.examiner import THINKING_TOKENS, Examiner, Failed, Skipped, answer
from sparkserve.probe.sizing import Sizer
from sparkserve.probe.workloads import filler, nonce

DEFAULT_TOKENS = 8192
SMALLEST_TOKENS = 3072
_ANSWER_TOKENS = 64
# Where in the prompt each code stands.
_DOORS = {"garden": 0.05, "cellar": 0.45, "kitchen": 0.85}


def _question(door: str) -> str:
    return f"\n\nWhat is the code of the {door} door?"


def _document(opening: str, codes: dict[str, int], characters: int) -> str:
    sentences = filler("prose", "recall", characters).split(". ")
    count = len(sentences)
    for door, place in reversed(_DOORS.items()):
        sentences.insert(int(place * count), f"Remember this: the code of the {door} door is {codes[door]}")
    return f"Document {opening}.\n\n" + ". ".join(sentences) + "."


def _size(examiner: Examiner) -> tuple[int, int | None]:
    """The prompt's size, and the most that leaves room for the answer."""
    context, wanted = examiner.client.context_tokens, examiner.recall_tokens
    if context is None:
        if wanted == "full":
            raise Failed("the server does not state its context length", "Give --recall-tokens a number.")
        return wanted or DEFAULT_TOKENS, None
    most = context - (min(2048, context // 4) if examiner.thinks else 2 * _ANSWER_TOKENS)
    if isinstance(wanted, int) and wanted > context:
        raise Failed(
            f"the context is {context:,} tokens, not {wanted:,}", "MAX_MODEL_LEN is lower than you expect."
        )
    if wanted is None and most < SMALLEST_TOKENS:
        raise Skipped(f"a context of {context:,} tokens does not reach well past 2,048")
    return most if wanted == "full" else min(wanted or DEFAULT_TOKENS, most), most


async def recall(examiner: Examiner) -> str:
    client = examiner.client

    async def count(text: str) -> int:
        reply = await client.chat({"messages": user(text), "max_tokens": 1})
        if reply.error:
            raise Failed(reply.error, "The engine failed on a short prompt. Read the server's log.")
        if not reply.prompt_tokens:
            raise Failed(
                "the answer has no `usage`", "The server counts no tokens, so no prompt can be sized."
            )
        return reply.prompt_tokens

    tokens, most = _size(examiner)
    opening = nonce()
    codes = dict(zip(_DOORS, Random("recall").sample(range(1000, 10000), len(_DOORS)), strict=True))
    sizer = await Sizer.calibrate(client, "prose", count)
    characters = await sizer.fit(
        lambda size: _document(opening, codes, size) + _question("garden"), tokens, most
    )
    document = _document(opening, codes, characters)
    room = THINKING_TOKENS
    if client.context_tokens and most:
        # Without /tokenize the prompt may have come out a little longer than meant.
        room = client.context_tokens - min(round(tokens * 1.1), most) - 16
    refused = examiner.missing("recall", "The context is shorter than the prompt. Raise MAX_MODEL_LEN.")
    for door, code in codes.items():
        reply = await examiner.ask(
            document + _question(door), tokens=_ANSWER_TOKENS, room=room, refused=refused
        )
        size = reply.prompt_tokens or tokens
        if size < tokens * 0.7:
            raise Failed(
                f"of about {tokens:,} tokens the server read {size:,}", "The server cuts long prompts."
            )
        if str(code) not in answer(reply).replace(",", ""):
            place = f"{_DOORS[door]:.0%} of {size:,} tokens"
            seen = f"the code {code} at {place} came back as {examiner.quote(answer(reply))}"
            control = await examiner.ask(_document(opening, codes, 600) + _question(door))
            if str(code) not in answer(control).replace(",", ""):
                raise Failed(
                    seen, "It fails on a short prompt too, so the model is too weak or damaged throughout."
                )
            raise Failed(
                seen,
                "A short prompt works, so long context is at fault: sparse-attention indexer weights "
                "that were skipped, wrong RoPE scaling, too coarse a KV cache type, or too small a model.",
            )
    return f"{len(codes)} of {len(codes)} codes found in {size:,} tokens"
