"""Streams with made-up arrival times, so that every figure has one right value."""

import json
from random import Random

import pytest

from sparkserve.probe.metrics import Counters, parse_counters
from sparkserve.probe.reply import Reply
from sparkserve.probe.results import Case
from sparkserve.probe.tally import Tally, findings_of
from sparkserve.probe.timing import Batch, Problem, time_reply


def event(delta=None, finish=None, **extra):
    choices = [] if delta is None else [{"delta": delta, "finish_reason": finish}]
    return f"data: {json.dumps({'choices': choices, **extra}, ensure_ascii=False)}\n\n".encode()


def stream(sizes, *, first=2.0, rate=50.0, field="content", continuous=False, prompt=1000, cached=None):
    reply, sent = Reply(streamed=True), 0
    reply.feed(event({"role": "assistant", "content": ""}) + b": keep-alive\n\n", 0.01)
    for size in sizes:
        sent += size
        extra = {"usage": {"prompt_tokens": prompt, "completion_tokens": sent}} if continuous else {}
        reply.feed(event({field: "word " * size}, **extra), first + (sent - sizes[0]) / rate)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": sent,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    reply.feed(event({}, "length") + event(usage=usage) + b"data: [DONE]\n\n", 99.0)
    reply.close(99.0)
    return reply


@pytest.mark.parametrize("sizes", [[1] * 16, [4] * 4, [1, 5, 3, 7], [9, 1, 6]])
@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("continuous", [False, True])
def test_rates_come_from_usage_and_the_first_text(sizes, field, continuous):
    timing = time_reply(stream(sizes, field=field, continuous=continuous), 16)
    assert timing.ttft_s == 2.0
    assert timing.decode_tok_s == pytest.approx(50)


def test_tokens_without_text_count_with_their_time():
    reply = Reply(streamed=True)
    for count, text in enumerate(["", "Hi", "", ""], start=1):
        reply.feed(event({"content": text}, usage={"prompt_tokens": 9, "completion_tokens": count}), count)
    timing = time_reply(reply, 4)
    assert (timing.ttft_s, timing.decode_tok_s) == (2, 1)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_may_be_split_anywhere(newline):
    data = (
        event({"content": "na\u00efve \u2028"}) + event({"content": "\u6771\u4eac"}, "stop") + b"data:[DONE]"
    )
    data, rng = data.replace(b"\n", newline), Random(1)
    for _ in range(50):
        reply, cuts = Reply(streamed=True), sorted(rng.sample(range(len(data)), 12))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            reply.feed(data[start:end], 0)
        reply.close(0)
        assert (reply.content, reply.error, reply.ended) == ("na\u00efve \u2028\u6771\u4eac", None, True)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (event({"content": "a"}), "cut short"),
        (event({"content": "a"}) + b'data: {"choi', "cut short"),
        (event({"content": "a"}, "length"), "without `usage`"),
        (event({"content": "a"}, "abort"), "`abort`"),
        (b'data: {"error": {"message": "out of memory"}}\n\ndata: [DONE]\n\n', "out of memory"),
        (b"data: " + b"[" * 100_000 + b"\n\ndata: [DONE]\n\n", "not a chat completion"),
        (event({}, "length", usage={"prompt_tokens": 1, "completion_tokens": 1}), "no content"),
    ],
    ids=range(7),
)
def test_broken_streams_are_failures(data, reason):
    reply = Reply(streamed=True)
    reply.feed(data, 1)
    reply.close(1)
    problem = time_reply(reply, 1)
    assert problem.kind == "failed"
    assert reason in problem.reason


def test_a_short_answer_has_no_timing():
    assert time_reply(stream([1] * 9), 10) == Problem("short", "9 of 10 tokens")


def tally(*replies, depth=0, load=0.1, **counters):
    gathered = Tally(Case("prose", depth, 1000, len(replies)), 11, template_tokens=20)
    gathered.add_cold(1, Batch(replies, 11, Counters(**counters), load), depth)
    return gathered.result()


def test_the_aggregate_is_over_the_shared_window_not_a_sum_of_rates():
    result = tally(stream([1] * 11, first=1, rate=10), stream([1] * 11, first=2, rate=10))
    assert (result.ttft_s, result.decode_tok_s) == (1.5, 10)
    assert (result.aggregate_prefill_tok_s, result.aggregate_decode_tok_s) == (1000, 10)
    assert (result.spread["ttft_s"].min, result.spread["ttft_s"].max) == (1, 2)


def test_failed_and_short_requests_are_counted_and_left_out():
    result = tally(stream([1] * 11), stream([1] * 5, first=0.1, rate=900), Reply(error="HTTP 500"))
    assert (result.requests, result.failed, result.short) == (3, 1, 1)
    assert (result.ttft_s, result.aggregate_decode_tok_s) == (2, None)
    assert result.decode_tok_s == pytest.approx(50)
    assert [(f.level, f.code) for f in findings_of(result)] == [
        ("error", "failed-requests"),
        ("warning", "short-requests"),
    ]


def test_prefill_at_depth_counts_only_the_tokens_that_were_read():
    result = tally(stream([1] * 11, prompt=9000, cached=7900), depth=8000)
    assert (result.measured_prompt_tokens, result.prefill_tok_s, result.flags) == (1000, 550, [])


@pytest.mark.parametrize(
    ("reply", "context", "flags"),
    [
        ({}, {"cache_hits": 16}, []),
        ({}, {"cache_hits": 900}, ["cold-cache-hit"]),
        ({}, {"cache_hits": 0, "external_cache_hits": 900}, ["cold-cache-hit"]),
        ({"cached": 900}, {}, ["cold-cache-hit"]),
        ({}, {"cache_hits": 900, "generated_tokens": 500}, ["other-traffic"]),
        ({"prompt": 9000}, {"depth": 8000, "cache_hits": 0}, ["context-not-cached"]),
        ({"prompt": 9000}, {"depth": 8000}, ["context-unverified"]),
        ({}, {"preemptions": 1}, ["preempted"]),
        ({"prompt": 1100}, {}, ["size-off"]),
        ({"rate": 1e9}, {}, ["buffered"]),
        ({}, {"load": 0.95}, ["client-busy"]),
    ],
)
def test_flags(reply, context, flags):
    assert tally(stream([1] * 11, **reply), **context).flags == flags


def test_speculation_and_the_loop_that_flatters_it():
    result = tally(stream([1] * 40), drafts=10, draft_tokens=30, accepted_tokens=15)
    assert (result.spec_acceptance_rate, result.spec_acceptance_length) == (0.5, 2.5)
    assert result.flags == ["looping"]


def test_counters_are_summed_over_engines_and_unknown_after_a_restart():
    page = (
        "# TYPE vllm:prefix_cache_hits_total counter\n"
        'vllm:prefix_cache_hits_total{engine="0"} 1e3\nvllm:prefix_cache_hits_total{engine="1"} 24.0\n'
        'vllm:prefix_cache_hits_created{engine="0"} 1.7e9\nvllm:generation_tokens_total 5\n'
    )
    now = parse_counters(page)
    assert now == Counters(cache_hits=1024, generated_tokens=5)
    assert now.since(Counters(cache_hits=24, generated_tokens=70)) == Counters(cache_hits=1000)
    assert parse_counters("<html>") == parse_counters("vllm:generation_tokens_total{ x") == Counters()
