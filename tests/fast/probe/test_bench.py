"""The command against the scripted server. How close the times come is for benchmarks/probe_accuracy.py."""

import json
import socket

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.cli.main import main
from sparkserve.probe.target import server_url
from sparkserve.probe.workloads import WORKLOADS
from tests.support.scripted_server import TEMPLATE_TOKENS, scripted_server

KEY = "key-that-must-not-show"


@pytest.fixture(autouse=True)
def _nothing_running(monkeypatch, tmp_path):
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path))


@pytest.fixture
def bench(capsys):
    def run(url, *options):
        usual = ["--prompt-tokens", "300", "--output-tokens", "16", "--runs", "2"]
        status = main(["bench", "--json", "--url", url, *usual, *options])
        printed = capsys.readouterr()
        assert KEY not in printed.out + printed.err
        assert "\x1b" not in printed.err
        return status, json.loads(printed.out)

    return run


def codes(document):
    return [finding["code"] for finding in document["findings"]]


def full_length(server):
    return [request for request in server.requests if request.get("max_tokens") == 16]


@pytest.mark.parametrize(("tokenize", "slack"), [(True, 2), (False, 45)])
def test_prompts_are_unique_sized_and_forced(bench, tokenize, slack):
    with scripted_server(tokenize=tokenize) as server:
        options = ["--workload", ",".join(WORKLOADS), "--concurrency", "2", "--runs", "1"]
        status, document = bench(server.url, *options)
    assert status == 0
    assert [result["workload"] for result in document["results"]] == list(WORKLOADS)
    prompts = [request["messages"][0]["content"].split() for request in full_length(server)]
    assert len({words[0] for words in prompts}) == len(prompts) == 12
    assert all(abs(len(words) + TEMPLATE_TOKENS - 300) <= slack for words in prompts)
    assert all(request["ignore_eos"] and request["min_tokens"] == 16 for request in full_length(server))


def test_a_second_benchmark_is_cold_too(bench):
    with scripted_server(acceptance=0.6) as server:
        bench(server.url)
        result = bench(server.url)[1]["results"][0]
    assert result["cache_hit_rate"] < 0.05
    assert result["warm_cache_hit_rate"] == 1
    assert result["spec_acceptance_rate"] == pytest.approx(0.6)
    assert len(result["spread"]["ttft_s"]["runs"]) == result["requests"] == 2
    assert "cold-cache-hit" not in result["flags"]


@pytest.mark.parametrize("script", [{}, {"metrics": False, "cached_in_usage": True}])
def test_a_cold_run_that_hit_the_cache_is_flagged(bench, script):
    with scripted_server(faults=["always-cached"], **script) as server:
        assert "cold-cache-hit" in codes(bench(server.url)[1])


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_depth_loads_the_context_first(bench, prefix_cache):
    with scripted_server(prefix_cache=prefix_cache) as server:
        result = bench(server.url, "--depth", "2k")[1]["results"][0]
    assert result["measured_prompt_tokens"] == pytest.approx(300, abs=6)
    assert result["cache_hit_rate"] == pytest.approx(2000 / 2300 if prefix_cache else 0, abs=0.01)
    assert ("context-not-cached" in result["flags"]) != prefix_cache


def test_a_strict_server_with_nothing_but_chat(bench):
    refuses = ["ignore_eos", "min_tokens", "cache_salt", "max_tokens"]
    with scripted_server(
        tokenize=False, metrics=False, context=None, api="/openai", refuses=refuses
    ) as server:
        status, document = bench(f"{server.url}/openai")
    result = document["results"][0]
    assert status == 0
    assert "length-not-forced" in codes(document)
    assert result["ttft_s"] > 0
    assert result["cache_hit_rate"] is result["spec_acceptance_rate"] is document["stack"]["recipe"] is None


def test_every_mishap_is_reported(bench):
    with scripted_server(
        mishaps=dict(enumerate(["cut", "drop", "short", "http-500", "error-event"], 1))
    ) as server:
        status, document = bench(server.url, "--runs", "6", "--warmup", "0")
    result = document["results"][0]
    assert (status, result["failed"], result["short"], len(result["spread"]["ttft_s"]["runs"])) == (
        1,
        4,
        1,
        1,
    )
    reasons = ["cut short", "cut short", "8 of 16", "HTTP 500", "EngineCore died"]
    assert all(words in failure["reason"] for words, failure in zip(reasons, result["failures"], strict=True))


@pytest.mark.parametrize(
    ("script", "options", "code"),
    [
        ({"usage": False}, [], "no-usage"),
        ({"context": 310}, [], "context-exceeded"),
        ({"api_key": "another"}, [], "unauthorized"),
        ({"api": "/elsewhere"}, [], "no-models"),
        ({"faults": ["echoes-key"]}, [], "request-failed"),
        ({}, ["--model", "other"], "unknown-model"),
        ({}, ["--save", "no/such/folder.json"], "cannot-write"),
    ],
)
def test_refusals_come_before_any_measuring(bench, monkeypatch, script, options, code):
    monkeypatch.setenv("API_KEY", KEY)
    with scripted_server(**script) as server:
        status, document = bench(server.url, *options)
    assert (status, codes(document), full_length(server)) == (1, [code], [])


def test_a_closed_port(bench):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        assert codes(bench(f"127.0.0.1:{held.getsockname()[1]}")[1]) == ["unreachable"]


def test_saved_results_compare_and_hold_no_key(bench, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("API_KEY", f" {KEY}\r\n")
    a, b, picture = (str(tmp_path / name) for name in ("a.json", "b.json", "a.svg"))
    with scripted_server(api_key=KEY) as server:
        status, document = bench(f"{server.url}/v1/", "--save", a, "--plot", picture, "--note", f"with {KEY}")
        bench(server.url, "--save", b, "--extra-body", '{"top_k": 5}')
    assert (status, server.requests[-1]["top_k"]) == (0, 5)
    assert json.loads((tmp_path / "a.json").read_text()) == document
    assert (tmp_path / "a.svg").read_text().startswith("<svg")
    assert main(["bench", "compare", a, b, "--json"]) == 0
    differences = json.loads(capsys.readouterr().out)["stack"]
    assert [item["name"] for item in differences] == ["settings.note", "settings.extra_body.top_k"]


@pytest.mark.parametrize(
    "options",
    [
        ["--concurrency", "0"],
        ["--concurrency", "100000"],
        ["--prompt-tokens", "1,,2"],
        ["--runs", "-1"],
        ["--workload", "porse"],
        ["--timeout", "nan"],
        ["--plot", "a.png"],
        ["--extra-body", "[1]"],
        ["--extra-body", '{"top_p": NaN}'],
        ["--extra-body", '{"stream": false}'],
    ],
)
def test_bad_usage(options, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["bench", *options])
    assert stop.value.code == 2
    assert f"argument {options[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["h:1", "http://h:1/", " 'http://h:1/v1/' ", "http://h:1/v1/chat/completions"]
)
def test_urls_as_people_paste_them(text):
    assert server_url(text) == "http://h:1"


@pytest.mark.parametrize(
    "text", ["", "ftp://h", "http://h:port", "http://[", "a..b", f"http://u:{KEY}@h", f"h?key={KEY}"]
)
def test_bad_urls(text):
    with pytest.raises(Refusal, match="bad-url") as refusal:
        server_url(text)
    assert KEY not in str(refusal.value)
