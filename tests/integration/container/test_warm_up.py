"""The requests that come between the first answer and "ready"."""

import pytest

from sparkserve.protocol.state import describe

LIMITS = (6, 4096)


def prompts(body):
    prompt = body.get("prompt", body.get("input"))
    if not isinstance(prompt, list):
        return []
    return prompt if isinstance(prompt[0], list) else [prompt]


def test_ready_comes_after_every_shape(supervised):
    node = supervised(warm_up=LIMITS)
    state = node.reaches(status="ready")
    assert (list(state.times)[-2:], state.findings) == (["answer", "requests"], [])
    bodies = [body for _, body in node.requests]
    long = [prompt for body in bodies for prompt in prompts(body) if len(prompt) > 4096]
    assert long[0][:4096] == long[1][:4096] and long[0] != long[1]
    assert {1, 7, 64, 2048, 4096} <= {len(prompt) for body in bodies for prompt in prompts(body)}
    greedy = [body for body in bodies if body.get("temperature") == 0 and prompts(body)]
    sampled = [body for body in bodies if body.get("top_k") and body["top_p"] < 1]
    for kind in (greedy, sampled):
        assert {len(prompts(body)) for body in kind} == {1, 2, 3, 4, 5, 6}
    assert {"logprobs", "prompt_logprobs", "messages", "response_format"} <= {
        key for b in bodies for key in b
    }


def test_a_short_context_and_a_single_sequence_are_respected(supervised):
    node = supervised(warm_up=(1, 4096), flags=["--max-model-len", "100"])
    node.reaches(status="ready")
    bodies = [body for _, body in node.requests]
    assert max(len(prompt) + body["max_tokens"] for body in bodies for prompt in prompts(body)) == 100
    assert max(len(prompts(body)) for body in bodies) == 1


def test_a_pooling_model_gets_inputs(supervised):
    node = supervised([{"pooling": True}], warm_up=LIMITS)
    assert node.reaches(status="ready").findings == []
    assert {len(prompts(body)) for _, body in node.requests} >= {1, 2, 6}
    assert "does not take" not in node.output


def test_a_refused_or_failed_shape_does_not_fail_the_boot(supervised):
    node = supervised([{"meet": {"messages": 400, "min_p": 500}}], warm_up=LIMITS)
    [finding] = node.reaches(status="ready").findings
    assert (finding.level, finding.code) == ("warning", "warm-up-error") and "min-p" in finding.message
    assert "does not take a chat (HTTP 400" in node.output


@pytest.mark.parametrize("death", ["exit", "dead"])
def test_an_engine_that_dies_in_it_is_a_failed_boot(supervised, death):
    node = supervised([{"meet": {"prompt_logprobs": death}}], warm_up=LIMITS)
    assert node.exit_status() == 1
    assert (len(node.boots), node.errors[-1], node.leftovers()) == (1, "warm-up-failed", [])
    assert "at: 0 prompt logprobs" in node.output and "Ready after" not in node.output


def test_status_shows_the_progress_and_a_stop_is_heard(supervised):
    node = supervised([{"meet": {"messages": "hang"}}], warm_up=LIMITS)
    node.reaches(phase="requests")
    node.until(lambda: node.state.detail.endswith(": a chat"))
    assert describe(node.state).startswith("starting: running warm-up requests") and not node.state.healthy
    node.process.terminate()
    assert (node.exit_status(), node.state.phase) == (0, "")


def test_a_setting_turns_it_off(supervised):
    node = supervised(warm_up=LIMITS, tunables={"warm_up_requests": False})
    assert "requests" not in node.reaches(status="ready").times
    assert len(node.requests) == 1
