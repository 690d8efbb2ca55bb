"""`bench --beside`, `--second-turn` and `--format forum`."""

import json
import re

import pytest

from sparkserve.cli.main import main
from sparkserve.probe.compare import compare
from sparkserve.probe.forum import forum_post
from sparkserve.probe.markdown import comparison_markdown
from sparkserve.probe.reply import Chunk
from sparkserve.probe.results import Benchmark, Situation, summarise
from sparkserve.probe.situations import beside_figures
from tests.support.measurements import benchmark
from tests.support.scripted_server import scripted_server


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path))

    def run(server, *options, status=0):
        small = ["--prompt-tokens=100", "--output-tokens=16", "--runs=1", "--warmup=0"]
        assert main(["bench", "--url", server.url, *small, *options]) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in options else re.sub(" +", " ", printed)

    return run


def test_the_figures_beside_a_prompt_are_those_of_its_window():
    # Ten tokens a second until 1 s, then one each at 3 s and 4 s; the long prompt is read from 1.05 to 5.05.
    times = [*(n / 10 for n in range(11)), 3, 4, 5.1]
    chunks = [Chunk(at=at, characters=1, tokens_so_far=n) for n, at in enumerate(times, 1)]
    assert beside_figures(chunks, 1.05, 5.05) == pytest.approx(
        {"alone_decode_tok_s": 10, "decode_tok_s": 0.5, "longest_pause_s": 2, "ttft_s": 4}
    )


def test_a_long_prompt_is_sent_during_an_answer(bench):
    with scripted_server(continuous_usage=True, decode_tok_s=200) as server:
        [situation] = bench(server, "--beside=1000", "--json")["situations"]
    answer, long = server.requests[-2:]
    assert answer["max_tokens"] > 1000 and 980 < len(long["messages"][0]["content"].split()) <= 1000
    assert {"decode_tok_s", "longest_pause_s", "ttft_s"} <= situation["medians"].keys()


@pytest.mark.parametrize(("prefix_cache", "hits"), [(True, 0.97), (False, 0)])
def test_a_second_turn_continues_the_first(bench, prefix_cache, hits):
    with scripted_server(prefix_cache=prefix_cache) as server:
        [situation] = bench(server, "--second-turn=1000", "--json")["situations"]
    first, second = server.requests[-2:]
    assert [message["role"] for message in second["messages"]] == ["user", "assistant", "user"]
    assert (second["messages"][:1], second["cache_salt"]) == (first["messages"], first["cache_salt"])
    assert situation["medians"]["cache_hit_rate"] == pytest.approx(hits, abs=0.02)


@pytest.mark.parametrize("option", ["--beside=1000", "--second-turn=1000"])
def test_a_failed_situation_is_an_error_and_costs_no_case(bench, option):
    with scripted_server(mishaps={2: "http-500"}) as server:
        printed = bench(server, option, status=1)
    assert "| prose | 100 |" in printed and "1,000 tokens (stopped early)" in printed


def test_a_situation_beyond_the_context_is_refused_at_once(bench):
    with scripted_server(context=1024) as server:
        assert bench(server, "--beside=1000", "--json", status=1)["findings"][0]["code"] == "context-exceeded"
    assert server.requests == []


def test_situations_are_compared():
    def pausing(runs):
        middle, spread = summarise([[value] for value in runs])
        figures = {"medians": {"longest_pause_s": middle}, "spread": {"longest_pause_s": spread}}
        situation = Situation(kind="beside", tokens=1000, failures=[], **figures)
        return Benchmark(stack={}, results=[], situations=[situation], findings=[])

    text = re.sub(" +", " ", comparison_markdown(compare(pausing([4, 4.1, 3.9]), pausing([1, 1.1, 0.9]))))
    assert re.search(r"1,000 tokens \| longest pause s \| 4.00 \| 1.00 \| -75.0% \| .* \| better", text)


def test_a_forum_post_has_llama_benchys_rows_and_folds_the_stack(bench):
    with scripted_server() as server:
        printed = bench(server, "--depth=0,256", "--format=forum")
    assert re.findall(r"\| scripted \| ([^|]+) \|", printed) == [
        "pp100",
        "tg16",
        "pp100 @ d256",
        "tg16 @ d256",
    ]
    assert "- model:" in printed.partition("<details><summary>Stack")[2]
    assert "| tg64  | 50.00 ± 0.82 |" in forum_post(benchmark([50, 51, 49]))
