import json
from random import Random
from xml.etree import ElementTree

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.probe.compare import Difference, compare
from sparkserve.probe.markdown import benchmark_markdown, comparison_markdown
from sparkserve.probe.plot import plot
from sparkserve.probe.results import MAX_FILE_BYTES, load
from tests.support.measurements import benchmark


@pytest.mark.parametrize(
    ("a", "b", "metric", "verdict"),
    [
        ([50, 51, 49], [60, 61, 59], "decode_tok_s", "better"),
        ([50, 51, 49], [60, 61, 59], "ttft_s", "worse"),
        ([50, 60, 40], [60, 70, 50], "decode_tok_s", "within noise"),
        ([50, 50, 50], [50.5, 50.5, 50.5], "decode_tok_s", "within noise"),
        ([50], [90, 91], "decode_tok_s", "too few runs"),
    ],
)
def test_verdicts(a, b, metric, verdict):
    assert [change.verdict for change in compare(benchmark(a, metric), benchmark(b, metric)).changes] == [
        verdict
    ]


def test_chance_is_seldom_called_a_change_and_a_real_one_nearly_always():
    rng = Random(0)

    def share_changed(shift):
        pairs = [
            [benchmark([rng.gauss(mean, 3) for _ in range(3)]) for mean in (100, 100 + shift)]
            for _ in range(400)
        ]
        return sum(compare(*pair).changes[0].verdict != "within noise" for pair in pairs) / len(pairs)

    assert share_changed(0) < 0.025
    assert share_changed(20) > 0.95


def test_a_cache_hit_is_no_improvement():
    cached = benchmark([0.1, 0.1], "ttft_s", flags=["cold-cache-hit"])
    assert compare(benchmark([9, 9], "ttft_s"), cached).changes[0].verdict == "not comparable"


def test_stacks_are_compared_flag_by_flag():
    a = benchmark(time="1", arguments=["vllm", "serve", "m", "--max-num-seqs", "4", "--dtype", "auto"])
    b = benchmark(
        time="2", size=9, arguments=["vllm", "serve", "m", "--dtype=auto", "--max-num-seqs", "8", "--x"]
    )
    comparison = compare(a, b)
    assert comparison.stack == [
        Difference("arguments.--max-num-seqs", "4", "8"),
        Difference("arguments.--x", None, True),
    ]
    assert "Only in B: prose, 9 tokens" in comparison_markdown(comparison)


def test_other_peoples_text_stays_text():
    name = "a|b`<script>\x1b[2J\n# c"
    odd = benchmark(model=name)
    assert "| `m` | `` a\\|b`<script>\\x1b[2J # c `` |" in comparison_markdown(compare(benchmark(), odd))
    assert "\x1b" not in benchmark_markdown(odd)
    texts = [node.text for node in ElementTree.fromstring(plot(odd)) if node.tag.endswith("text")]
    assert texts[0] == "a|b`<script>\\x1b[2J # c"
    assert "50.0" in texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_load_however_they_were_saved(tmp_path, encoding):
    path = tmp_path / "a.json"
    path.write_text(benchmark().model_dump_json(indent=2), encoding=encoding, newline="\r\n")
    assert load(path) == benchmark()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "Expecting value"),
        ("[]", "no results"),
        ("[" * 100_000, "nested"),
        (" " * (MAX_FILE_BYTES + 1), "larger than 16 MiB"),
        (json.dumps({"format": 2, "results": []}), "format is 2"),
        (
            benchmark().model_dump_json().replace('"decode_tok_s":50.0', '"decode_tok_s":NaN'),
            "results.0.decode",
        ),
    ],
    ids=range(7),
)
def test_bad_files_are_refused_by_name(tmp_path, content, cause):
    path = tmp_path / "a.json"
    if content is not None:
        path.write_text(content)
    with pytest.raises(Refusal, match=cause) as refusal:
        load(path)
    assert str(path) in str(refusal.value)
