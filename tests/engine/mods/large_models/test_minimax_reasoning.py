"""Model output through vLLM's own composition of the reasoning and tool parsers, streamed and whole."""

import json
import random

import pytest

from tests.support.big_models import mods
from tests.support.tiny_minimax import CLOSE, END, OPEN, TAG, tokenizer

OURS, STOCK = "minimax_m3_recovering", "minimax_m3"
CALL = (
    f'{TAG}<tool_call>\n{TAG}<invoke name="weather">{TAG}<days>3{TAG}</days>{TAG}</invoke>\n{TAG}</tool_call>'
)
CALLED = [("weather", {"days": 3})]
PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
STEPS = pytest.mark.parametrize("step", [None, 1, 4, 1000])  # tokens in each chunk; None is no streaming


def reply(name, output, step, *, mode="enabled", ending=END, **fields):
    """Reasoning, content and tool calls, as a client puts them together."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS, **fields)
    with mods("minimax-m3-reasoning"):
        composed = ParserManager.get_parser("minimax_m3", name, enable_auto_tools=True)
    parser = composed(tokenizer(), request.tools, chat_template_kwargs={"thinking_mode": mode})
    if step is None:
        reasoning, content, calls = parser.parse(output, request, enable_auto_tools=True)
        return (
            reasoning or "",
            content or "",
            [(call.name, json.loads(call.arguments)) for call in calls or []],
        )

    prompt = tokenizer().encode("]~b]ai\n" + {"enabled": OPEN, "adaptive": "", "disabled": CLOSE}[mode])
    tokens = tokenizer().encode(output + ending)
    reasoning, content, calls = "", "", {}
    for first in range(0, len(tokens), step):
        chunk = tokens[first : first + step]
        text = tokenizer().decode(chunk, skip_special_tokens=True)
        if delta := parser.parse_delta(text, chunk, request, prompt, finished=first + step >= len(tokens)):
            reasoning += delta.reasoning or ""
            content += delta.content or ""
            for call in delta.tool_calls:
                parts = calls.setdefault(call.index, ["", ""])
                parts[0] += call.function.name or ""
                parts[1] += call.function.arguments or ""
    return reasoning, content, [(function, json.loads(arguments)) for function, arguments in calls.values()]


@STEPS
@pytest.mark.parametrize(("mode", "opening"), [("enabled", ""), ("adaptive", OPEN)])
def test_a_tool_call_in_an_open_block_is_made(step, mode, opening):
    output = f"{opening}I need the forecast.{CALL}"
    assert reply(STOCK, output, step, mode=mode)[1:] == ("", [])
    assert reply(OURS, output, step, mode=mode) == ("I need the forecast.", "", CALLED)


@STEPS
@pytest.mark.parametrize(("mode", "opening"), [("enabled", ""), ("adaptive", OPEN)])
def test_an_answer_in_an_open_block_is_given(step, mode, opening):
    text = "Six times seven.\nIt is 42."
    assert reply(STOCK, opening + text, step, mode=mode) == (text, "", [])
    assert reply(OURS, opening + text, step, mode=mode, max_tokens=100) == (text, text, [])


@STEPS
@pytest.mark.parametrize("fence", ["{}", "```json\n{}\n```\n"])
def test_a_request_for_json_gets_only_the_final_document(step, fence):
    document = '{\n  "days": [\n    {"n": 3}\n  ]\n}'
    text = 'Perhaps\n{"days": 1}\nNo.\n' + fence.format(document)
    assert reply(OURS, text, step, response_format={"type": "json_object"})[1] == document
    assert reply(OURS, text, step)[1] == text.strip()


@STEPS
def test_thinking_cut_off_by_the_token_limit_is_no_answer(step):
    text = "First I should think about"
    assert reply(OURS, text, step, ending="", max_tokens=len(text)) == (text, "", [])


@STEPS
@pytest.mark.parametrize("call", [f"{CALL} or perhaps", CALL[:60]], ids=["whole", "half"])
def test_a_call_in_thinking_that_was_cut_off_is_neither_made_nor_shown(step, call):
    text = f"I could say {call}"
    assert reply(OURS, text, step, ending="", max_tokens=len(tokenizer().encode(text)))[1:] == ("", [])


@STEPS
def test_an_answer_ended_by_a_stop_string_is_given(step):
    assert reply(OURS, "It is 42", step, ending="", max_tokens=100)[1] == "It is 42"


@STEPS
def test_a_call_that_was_only_thought_about_is_not_made(step):
    assert reply(OURS, f"I could say {CALL} but no.{CLOSE}Sunny.", step) == (
        f"I could say {CALL} but no.",
        "Sunny.",
        [],
    )


def test_closed_blocks_parse_as_with_the_stock_parser():
    rng = random.Random(10)
    pieces = ["word ", "\n", "]", "<", "]<]", "</mm", "[>[", TAG, "{", CALL]
    for _ in range(150):
        mode = rng.choice(["enabled", "adaptive", "disabled"])
        thought = "".join(rng.choices(pieces, k=rng.randrange(6)))
        block = {"enabled": f"{thought}{CLOSE}", "adaptive": f"{OPEN}{thought}{CLOSE}", "disabled": ""}[mode]
        output = block + rng.choice(["Sunny.", CALL, f"Checking.{CALL}"])
        step = rng.choice([None, 1, 3])
        assert reply(OURS, output, step, mode=mode) == reply(STOCK, output, step, mode=mode), (output, step)
