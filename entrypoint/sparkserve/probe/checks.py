"""Checks of plain chat. Each returns what it saw, or raises `Failed` with the likely cause."""

import json
import re
from collections.abc import Mapping

from sparkserve.probe.examiner import Examiner, Failed, Skipped, answer
from sparkserve.probe.reply import Reply
from sparkserve.probe.results import parse_json
from sparkserve.probe.text import loop, reasoning_markup

_BAD_LOAD = (
    "The weights loaded wrongly (quantization, skipped tensors, a kernel that is wrong on this GPU), "
    "or the tokenizer or chat template does not belong to the model."
)
_REASONING_PARSER = "--reasoning-parser is missing or is not the one for this model."
_EASY = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "Which planet is the largest in the solar system?": "jupiter",
}
_HARD = {
    "What is 17 times 23? Give only the number.": "391",
    "Which chemical element has the symbol W? Give only its name.": "tungsten|wolfram",
    "Anna is taller than Ben, and Ben is taller than Carl. Who is the shortest? Give only the name.": "carl",
    "What does this Python code print? Give only the output.\n\nprint(sum(range(5)) * 3)": "30",
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "place_name": {"type": "string", "enum": ["London", "Paris", "Rome"]},
        "is_capital": {"type": "boolean"},
    },
    "required": ["place_name", "is_capital"],
    "additionalProperties": False,
}


def _require_answer(examiner: Examiner, reply: Reply) -> str:
    if text := answer(reply):
        return text
    if not reply.reasoning:
        raise Failed("the answer is empty", _BAD_LOAD)
    seen = f"there is reasoning but no answer: {examiner.quote(reply.reasoning[-160:])}"
    if reply.finish_reason == "length":
        raise Failed(seen, f"The model never stops thinking. {_BAD_LOAD}")
    raise Failed(seen, f"The model did not close its thinking block, or {_REASONING_PARSER}")


async def _known(examiner: Examiner, questions: Mapping[str, str], cause: str) -> str:
    for question, expected in questions.items():
        reply = await examiner.ask(question)
        if reply.finish_reason == "length" and not re.search(expected, reply.content, re.IGNORECASE):
            reply = await examiner.ask(question, tokens=512)
        text = _require_answer(examiner, reply)
        if not re.search(rf"\b(?:{expected})\b", text, re.IGNORECASE):
            raise Failed(f"{examiner.quote(question)} was answered with {examiner.quote(text)}", cause)
    return f"{len(questions)} of {len(questions)} right"


async def known_answers(examiner: Examiner) -> str:
    return await _known(examiner, _EASY, _BAD_LOAD)


async def knowledge(examiner: Examiner) -> str:
    if not examiner.claims("knowledge"):
        small = "The model is too small for these (leave `knowledge` out of --capabilities)."
        return await _known(examiner, _HARD, f"{small} Otherwise: {_BAD_LOAD}")
    return await _known(examiner, _HARD, f"The model is fluent but damaged. {_BAD_LOAD}")


async def repetition(examiner: Examiner) -> str:
    reply = await examiner.ask("Explain in one paragraph why the sky is blue.", tokens=256)
    for text in (reply.content, reply.reasoning):
        if passage := loop(text):
            raise Failed(
                f"the text keeps repeating {examiner.quote(passage)}",
                "Damaged weights, too coarse a KV cache type, a faulty attention kernel or drafter, "
                "or a wrong end-of-text token.",
            )
    return f"no loop in {len(reply.reasoning) + len(_require_answer(examiner, reply)):,} characters"


async def streaming(examiner: Examiner) -> str:
    question = "What is the capital of France? Describe it in two sentences."
    reply = await examiner.ask(question, tokens=128, stream=True)
    proxy = "A proxy before the server buffers the answer, or the server ignores `stream`."
    if not reply.streamed:
        raise Failed("the answer came whole, not as server-sent events", proxy)
    text, chunks = _require_answer(examiner, reply), reply.chunks
    if len(chunks) == 1 and len(text.split()) > 8:
        raise Failed("all the text came in one chunk", proxy)
    waited, lasted = chunks[0].at - reply.sent_at, chunks[-1].at - chunks[0].at
    if len(chunks) >= 16 and waited > 1 and lasted < len(chunks) / 10_000:
        raise Failed(f"after {waited:.1f} s of silence, {len(chunks)} chunks came at once", proxy)
    if not reply.finish_reason:
        raise Failed("the stream has no finish_reason", "The server or a proxy drops the last chunk.")
    if "paris" not in text.lower() or "\ufffd" in text:
        cause = (
            "If known-answers passed, a streaming parser or the detokenizer loses text. If not, see there."
        )
        raise Failed(f"the streamed answer is {examiner.quote(text)}", cause)
    return f"{len(chunks)} chunks, finish_reason {examiner.quote(reply.finish_reason)}"


async def reasoning(examiner: Examiner) -> str:
    question = "A train leaves at 9:40 and arrives at 11:15. How many minutes does the trip take?"
    # A server has one parser for whole answers and another for streams.
    replies = [await examiner.ask(question, stream=stream) for stream in (False, True)]
    for reply in examiner.replies:
        if markup := reasoning_markup(reply.content):
            raise Failed(f"`content` holds {examiner.quote(markup)}", _REASONING_PARSER)
    if not any(reply.reasoning.strip() for reply in replies):
        if not examiner.claims("reasoning"):
            raise Skipped("the model showed no reasoning, and none leaked into an answer")
        raise Failed(
            "there is no reasoning field", f"Thinking is off in the chat template, or {_REASONING_PARSER}"
        )
    for reply in replies:
        if not reply.reasoning.strip():
            raise Failed(
                f"the {'streamed' if reply.streamed else 'whole'} answer has no reasoning", _REASONING_PARSER
            )
        text = _require_answer(examiner, reply)
        if len(reply.reasoning) > 80 and reply.reasoning.strip() in text:
            raise Failed("`content` repeats the reasoning", _REASONING_PARSER)
    return "reasoning and answer are apart, whole and streamed"


def _fits_schema(text: str) -> bool:
    try:
        value = parse_json(text)
    except ValueError:
        return False
    return (
        isinstance(value, dict)
        and value.keys() == {"place_name", "is_capital"}
        and value["place_name"] in ("London", "Paris", "Rome")
        and isinstance(value["is_capital"], bool)
    )


async def json_schema(examiner: Examiner) -> str:
    cause = "Structured output is off or broken, or --reasoning-parser does not see where thinking ends."
    # The question names no key, so only a server that enforces the schema can pass.
    reply = await examiner.ask(
        "Describe the city of Paris as JSON.",
        refused=examiner.missing("json-schema", cause),
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "city", "strict": True, "schema": _SCHEMA},
        },
    )
    if not _fits_schema(reply.content):
        raise Failed(f"{examiner.quote(reply.content)} does not fit the schema", cause)
    return json.dumps(json.loads(reply.content))
