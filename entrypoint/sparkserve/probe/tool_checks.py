"""Checks of tool calling."""

import json
from typing import Any

from sparkserve.probe.client import user
from sparkserve.probe.examiner import Examiner, Failed, Skipped, answer
from sparkserve.probe.reply import Reply
from sparkserve.probe.results import parse_json
from sparkserve.probe.text import tool_markup

_PARSER = "--tool-call-parser is missing or is not the one for this model."
_TEMPLATE = "The chat template does not fit the model's tool format, or the weights are damaged."
_QUESTION = "Use the tool to get the weather forecast for Lisbon for the next 3 days."
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "The name of the city."},
                "days": {"type": "integer", "description": "How many days to forecast."},
            },
            "required": ["city", "days"],
        },
    },
}


async def _ask(examiner: Examiner, question: str | list[dict[str, Any]], stream: bool = False) -> Reply:
    refused = examiner.missing("tools", "The server needs --enable-auto-tool-choice and --tool-call-parser.")
    return await examiner.ask(
        question, tokens=256, refused=refused, tools=[_TOOL], tool_choice="auto", stream=stream
    )


def _right_arguments(text: str) -> bool:
    try:
        arguments = parse_json(text)
    except ValueError:
        return False
    return (
        isinstance(arguments, dict)
        and arguments.keys() == {"city", "days"}
        and "lisbon" in str(arguments["city"]).lower()
        and arguments["days"] == 3
    )


async def tool_call(examiner: Examiner) -> str:
    for stream in (False, True):
        reply, kind = await _ask(examiner, _QUESTION, stream), "streamed" if stream else "whole"
        if not reply.tool_calls:
            seen = f"the {kind} answer has no call: {examiner.quote(reply.content)}"
            if tool_markup(reply.content):
                raise Failed(seen, _PARSER)
            if not reply.content.strip() and tool_markup(reply.reasoning):
                raise Failed(
                    seen, "The call is inside an unclosed thinking block, where the parser loses it."
                )
            raise Failed(seen, f"The model was not trained to call tools. Otherwise: {_TEMPLATE}")
        for call in reply.tool_calls:
            if call.name != "get_weather" or not _right_arguments(call.arguments):
                seen = f"the {kind} call is {examiner.quote(f'{call.name}({call.arguments})')}"
                raise Failed(seen, f"The parser garbles names or types: {_PARSER} Otherwise: {_TEMPLATE}")
            if not call.id:
                raise Failed(
                    f"the {kind} call has no id", "The parser is faulty: clients need the id to reply."
                )
    return "right name and arguments, whole and streamed"


async def tool_result(examiner: Examiner) -> str:
    arguments = json.dumps({"city": "Lisbon", "days": 3})
    # Mistral's templates take only ids of nine letters and digits.
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": "get_weather", "arguments": arguments},
    }
    result = json.dumps({"city": "Lisbon", "days": 3, "sky": "sunny", "highest_celsius": 27})
    reply = await _ask(
        examiner,
        [
            *user(f"{_QUESTION} Then tell me the highest temperature."),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ],
    )
    cause = "The chat template drops or garbles tool results."
    if reply.tool_calls:
        raise Failed("given the result, the model called the tool again", cause)
    if "27" not in answer(reply):
        raise Failed(f"the result said 27 degrees, and the answer is {examiner.quote(answer(reply))}", cause)
    return "the answer uses the tool's result"


async def tool_restraint(examiner: Examiner) -> str:
    reply = await _ask(examiner, "What is the capital of Japan?")
    if reply.tool_calls:
        seen = f"a question that needs no tool got a call to {examiner.quote(reply.tool_calls[0].name)}"
        raise Failed(seen, f"The server forces calls whatever tool_choice says. Otherwise: {_TEMPLATE}")
    if not answer(reply):
        raise Failed(
            "with a tool on offer, a plain question got no answer", f"Plain text is swallowed: {_PARSER}"
        )
    return "no call where none is needed"


async def tool_leak(examiner: Examiner) -> str:
    """Look for leaked tool-call markup in the answers to the other checks."""
    for reply in examiner.replies:
        if markup := tool_markup(reply.content):
            raise Failed(f"`content` holds {examiner.quote(markup)}", _PARSER)
    if not any(reply.tool_calls for reply in examiner.replies):
        raise Skipped("no tool was called")
    return f"no markup in {len(examiner.replies)} answers"
