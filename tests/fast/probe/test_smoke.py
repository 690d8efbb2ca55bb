import pytest

from sparkserve.probe.smoke import CAPABILITIES, CHECKS, smoke
from sparkserve.probe.target import Target
from sparkserve.probe.text import loop, reasoning_markup, tool_markup
from sparkserve.probe.workloads import filler
from tests.support.scripted_server import scripted_server

TOOL_CHECKS = {"tool-call", "tool-result", "tool-restraint"}
# For each fault: the only checks that must fail, and words from the cause that the first one names.
FAULTS = {
    "fluent-nonsense": (["known-answers", "knowledge", "streaming"], "weights"),
    "damaged": (["knowledge"], "damaged"),
    "loops": (["repetition"], "KV cache"),
    "ignores-stream": (["streaming"], "proxy"),
    "no-finish-reason": (["streaming"], "last chunk"),
    "loses-streamed-text": (["streaming"], "loses text"),
    "cuts-stream": (["streaming", "tool-call", "reasoning"], "closed the stream"),
    "no-tool-parser": (["tool-call", "tool-markup"], "--tool-call-parser"),
    "call-inside-thinking": (["tool-call"], "unclosed thinking"),
    "string-arguments": (["tool-call"], "types"),
    "streamed-string-arguments": (["tool-call"], "types"),
    "drops-tool-result": (["tool-result"], "chat template"),
    "always-calls": (["tool-restraint"], "tool_choice"),
    "leaks-tool-markup": (["tool-markup"], "--tool-call-parser"),
    "no-reasoning-parser": (["reasoning"], "--reasoning-parser"),
    "unclosed-thinking": (["reasoning"], "did not close"),
    "no-thinking": (["reasoning"], "Thinking is off"),
    "ignores-schema": (["json-schema"], "Structured output"),
    "forgets-past-2048": (["recall"], "indexer"),
    "forgets-all": (["recall"], "short prompt too"),
    "truncates": (["recall"], "cuts long prompts"),
}


def run(capabilities=CAPABILITIES, recall_tokens=None, **script):
    with scripted_server(**{"context": 4096, "decode_tok_s": 1e9, "prefix_cache": False} | script) as server:
        stated = None if capabilities is None else frozenset(capabilities)
        return smoke(Target(server.url, capabilities=stated), recall_tokens)


def having(status, result):
    return [outcome.check for outcome in result.outcomes if outcome.status == status]


@pytest.mark.parametrize("script", [{}, {"tokenize": False, "context": None}, {"faults": ["long-thinker"]}])
def test_a_sound_server_passes_every_check(script):
    result = run(None, **script)
    assert having("passed", result) == list(CHECKS)
    assert result.passed


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_checks_and_no_others(fault):
    checks, cause = FAULTS[fault]
    result = run(faults=[fault])
    assert having("failed", result) == checks
    assert cause in next(outcome.cause for outcome in result.outcomes if outcome.status == "failed")
    assert not result.passed


def test_every_check_has_a_fault_that_fails_it():
    assert {check for checks, _ in FAULTS.values() for check in checks} == set(CHECKS)


def test_only_stated_capabilities_are_checked():
    result = run(["chat"], faults=["damaged", "no-tool-parser", "ignores-schema", "forgets-all"])
    assert having("passed", result) == ["known-answers", "repetition", "streaming"]
    assert result.passed


def test_a_model_that_a_recipe_describes_is_spared_what_it_cannot_do():
    with scripted_server(faults=["damaged"]) as server:
        result = smoke(Target(server.url), known_models={"scripted": frozenset(["json-schema"])})
    assert having("passed", result) == ["json-schema"]
    assert result.passed


def test_a_missing_feature_fails_only_where_it_was_promised():
    script = {"refuses": ["tools", "response_format"], "faults": ["no-thinking"]}
    missing = TOOL_CHECKS | {"reasoning", "json-schema"}
    assert set(having("failed", run(**script))) == missing
    assert set(having("skipped", run(None, **script))) == missing | {"tool-markup"}


def test_skipping_everything_is_no_pass():
    result = run(["recall"], context=2048)
    assert having("skipped", result) == list(CHECKS)
    assert not result.passed


@pytest.mark.parametrize("tokenize", [True, False])
def test_recall_can_fill_the_context(tokenize):
    outcome = run(["chat"], "full", context=20_000, tokenize=tokenize).outcomes[-1]
    assert outcome.status == "passed"
    assert 18_000 < int(outcome.detail.split()[-2].replace(",", "")) < 20_000


@pytest.mark.parametrize(
    "text",
    [
        "!" * 200,
        "Well. " + "I must check again. " * 9,
        "".join(f"{n}. The sky is very blue.\n" for n in range(60)),
    ],
)
def test_loops_are_found(text):
    assert loop(text)


def test_ordinary_text_is_no_loop():
    assert not any(loop(filler("prose", str(seed), 3000)) for seed in range(10))
    assert not loop("Title\n" + "=" * 80)


@pytest.mark.parametrize(
    "text",
    [
        "<minimax:tool_call>",
        "<\uff5cDSML\uff5cinvoke name=",
        "<\uff5ctool\u2581calls\u2581begin\uff5c>",
        "[TOOL_CALLS]get",
        "<function=get_weather>",
        "commentary to=functions.get_weather",
        '{"name": "get_weather", "parameters": {}}',
    ],
)
def test_tool_markup_of_each_family(text):
    assert tool_markup(f"Sure. {text}")


def test_words_about_tools_and_thinking_are_no_markup():
    text = 'I think a tool call needs a function, as in {"name": "Paris"} or <b>this</b>.'
    assert tool_markup(text) is None
    assert reasoning_markup(text) is None
    assert reasoning_markup("so.</mm:think>Paris") == "</mm:think>"


def test_a_server_with_a_tool_parser_is_asked_for_calls_although_its_recipe_states_nothing():
    with scripted_server(context=4096, decode_tok_s=1e9) as server:
        target = Target(server.url, deployment={"arguments": ["--tool-call-parser", "hermes"]})
        result = smoke(target, known_models={"scripted": frozenset({"chat"})})
    assert set(having("passed", result)) >= TOOL_CHECKS and "knowledge" in having("skipped", result)
