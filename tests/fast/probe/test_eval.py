"""`eval` and `eval compare` against scripted servers, and the noise test against drawn scores."""

import json
import re
from random import Random

import pytest

from sparkserve.base.findings import Refusal
from sparkserve.cli.main import main
from sparkserve.probe.quality.answers import holds, recall_lengths
from sparkserve.probe.quality.compare import compare
from sparkserve.probe.quality.material import fixed_texts, read_material
from sparkserve.probe.quality.scores import Evaluation, Graded, load
from sparkserve.probe.quality.tool_bench import LOCK
from tests.support.measurements import scored
from tests.support.scripted_scoring import scoring_server
from tests.support.scripted_server import scripted_server


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("API_KEY", raising=False)
    monkeypatch.setenv("SPARKSERVE_STATE", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        assert main(["eval", *words]) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else re.sub(" +", " ", printed)

    return run


def graded(scores):
    cases = [Graded(name=str(number), scores=runs, seen="") for number, runs in enumerate(scores)]
    return Evaluation(stack={}, passages=[], suites={"tools": cases}, findings=[])


def test_likelihood_is_saved_with_its_stack_and_compared(run):
    for name, logprob in (("a", -0.5), ("again", -0.5), ("b", -2.0)):
        with scoring_server(logprob) as server:
            printed = run("--url", server.url, "--suite", "logprobs", "--save", name, "--note", name)
    tokens = sum(len(text.text) - 1 for text in fixed_texts())
    assert f"| all text | {tokens:,} | 2.0000 | 7.39 | 0.0% |" in printed
    assert "<details>" in printed and "`scripted`" in printed

    same = run("--json", "compare", "a", "again")
    assert {change["verdict"] for change in same["changes"]} == {"the same"}
    assert (same["top_token"]["share"], same["stack"]) == (
        1,
        [{"name": "settings.note", "a": "a", "b": "again"}],
    )
    different = run("compare", "a", "b")
    assert (
        "| loss per token, all text | 0.5000 | 2.0000 | +1.5000 | +1.4995 to +1.5005 | worse |" in different
    )
    assert f"the same at 0.0% of {tokens:,} places" in different


def test_a_logprob_that_is_no_number_is_an_error_and_replaces_no_file(run, tmp_path):
    (tmp_path / "kept").write_text("earlier")
    with scoring_server(float("nan")) as server:
        document = run("--url", server.url, "--suite", "logprobs", "--save", "kept", "--json", status=1)
    assert [finding["code"] for finding in document["findings"]] == ["bad-logprobs"]
    assert (tmp_path / "kept").read_text() == "earlier"


def test_recall_shows_where_a_model_forgets_even_if_another_suite_fails(run):
    options = ["--suite", "logprobs,recall", "--lengths", "1K,4K", "--depths", "5%,95%", "--runs", "2"]
    with scripted_server(faults=["forgets-past-2048"]) as weak, scripted_server() as sound:
        printed = run("--url", weak.url, *options, "--save", "weak", status=1)
        run("--url", sound.url, *options, "--save", "sound", status=1)
    assert "| 1,024 tokens | 2 of 2 | 2 of 2 |\n| 4,096 tokens | 0 of 2 | 2 of 2 |" in printed
    assert weak.requests == sound.requests
    comparison = run("compare", "sound", "weak", "--json")
    assert [(case["name"], case["b"]) for case in comparison["cases"]] == [("4,096 tokens, at 5%", [0, 0])]


def test_lengths_follow_the_context():
    assert recall_lengths((), 8192) == [1024, 4096, 6144]
    with pytest.raises(Refusal, match="6,144 at most"):
        recall_lengths((8000,), 8192)


def test_own_prompts_are_graded_or_kept(run, tmp_path):
    lines = [
        {"prompt": "17 times 23?", "expect": 391},
        {"prompt": "Japan?", "expect": "tokyo"},
        {"prompt": "taller"},
    ]
    text = "\n\n".join(f" {json.dumps(line)} " for line in lines)
    (tmp_path / "own.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for name, faults in (("a", []), ("b", ["damaged"])):
        with scripted_server(faults=faults) as server:
            run("--url", server.url, "--prompts", "own.jsonl", "--save", name)
    comparison = run("compare", "a", "b", "--json")
    [change] = comparison["changes"]
    assert (change["a"], change["b"], change["verdict"]) == (100, 50, "within noise")
    assert [(case["seen_a"], case["seen_b"]) for case in comparison["cases"]] == [
        ("391", "42"),
        ("Carl", "42"),
    ]


def test_expected_words_are_whole():
    assert holds("It is NEW\nYork.", "new york") and holds("答案是北京。", "北京") and holds("(a+b)", "a+b")
    assert holds("391, or 391.", "391") and holds("so 2*(a+b)", "(a+b)") and holds("US$5", "$5")
    assert not any(holds(text, "391") for text in ("3912", "1,391", "391.5", "0.391"))
    assert not holds("a café", "caf")


def test_a_prompt_is_known_by_its_content_in_lines_or_in_an_array(tmp_path):
    def names(name, text):
        (tmp_path / name).write_text(text)
        return [question.name for question in read_material(tmp_path / name).questions]

    opening = "The same opening. " * 9
    entries = [{"prompt": f"{opening}{end}", "expect": expect} for end, expect in ("ax", "bx", "by")]
    in_lines = names("own.jsonl", "\n".join(map(json.dumps, entries)))
    assert len(set(in_lines)) == 3
    assert names("own.json", json.dumps(entries[::-1], indent=2)) == in_lines[::-1]


def test_a_plain_text_is_cut_without_loss(tmp_path):
    text = "a few words\n" * 400 + "字" * 6000
    (tmp_path / "own.txt").write_text(text)
    passages = [each.text for each in read_material(tmp_path / "own.txt").texts]
    assert "".join(passages) == text and max(map(len, passages)) <= 2500


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ('{"prompt": "a"}\nprompt', "line 2: not JSON"),
        ('[\n{"prompt": "a"},\nprompt]', "line 3: not JSON"),
        ('[{"prompt": "a"}, "b"]', "entry 2: it is not an object"),
        ("[]", "is empty"),
        ('{"promt": "a"}', "promt: no such key"),
        ('{"prompt": "\\ud800"}', "line 1: prompt"),
        ('{"prompt": " "}', "blank"),
        ('{"text": "a", "expect": "b"}', "goes with"),
        ("[" * 5000, "nested"),
        ('{"text": "a b"}\n' * 2001, "more than 2,000"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_prompts_are_refused_by_line(tmp_path, text, cause):
    (tmp_path / "own.jsonl").write_text(text)
    with pytest.raises(Refusal, match=cause):
        read_material(tmp_path / "own.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"results": []}', "bench compare"),
        ("[]", "no scores"),
        ('{"format": 2, "suites": {}}', "format is 2"),
        (scored([1.0]).model_dump_json().replace('"top_tokens":[1]', '"top_tokens":[]'), "differ in length"),
    ],
)
def test_other_files_are_refused(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(Refusal, match=cause):
        load(tmp_path / "file")


def test_two_points_of_a_score_are_noise_until_the_runs_asked_for_are_done():
    def judged(runs):
        a, b = [[100] * runs] * 69, [[0] * runs, [50] * runs] + [[100] * runs] * 67
        return compare(graded(a), graded(b)).changes[0]

    first = judged(1)
    assert (first.verdict, round(first.b - first.a, 1)) == ("within noise", -2.2)
    assert judged(1 + first.more_runs).verdict == "worse"
    assert judged(first.more_runs - 1).verdict == "within noise"


def test_like_servers_seldom_differ_and_unlike_ones_do():
    rng = Random(0)
    chances = [rng.choice([1, 1, 0.9, 0.5]) for _ in range(69)]

    def found(factor):
        a, b = (graded([[100 * (rng.random() < p * f)] for p in chances]) for f in (1, factor))
        return compare(a, b).changes[0].verdict in ("better", "worse")

    assert sum(found(1) for _ in range(200)) <= 5
    assert sum(found(0.6) for _ in range(50)) >= 45


def test_two_cases_that_both_change_settle_nothing():
    assert compare(graded([[100], [100]]), graded([[0], [0]])).changes[0].verdict == "too few cases"


def test_equal_scores_claim_no_interval():
    [change] = compare(graded([[100], [0]]), graded([[100], [0]])).changes
    assert (change.verdict, change.noise) == ("the same", None)


def test_likelihood_asks_for_more_text_and_goes_by_bytes_across_tokenizers():
    [change] = compare(scored([2.0] * 4), scored([2.2, 1.9, 2.1, 2.0])).changes
    # The differences have a mean of 0.05 and a standard error of 0.0645, and t is 5.841.
    assert (change.verdict, round(change.noise, 3), change.times_the_text) == ("within noise", 0.377, 57)
    other = compare(scored([2.0] * 4), scored([1.0] * 5, token=2))
    assert (other.changes[0].figure, other.changes[0].b, other.top_token) == (
        "loss per byte, all text",
        0.25,
        None,
    )
    assert other.left_out[0] == "texts that only B has: 1"


def test_the_lock_has_only_names_versions_and_hashes():
    entries = LOCK.read_text().replace("\\\n", "").splitlines()[1:]
    assert any(entry.startswith("tool-eval-bench==") for entry in entries)
    for entry in entries:
        assert re.fullmatch(r"[\w-]+==[\w.]+( ; [\w <=>'.]+?)?( +--hash=sha256:[0-9a-f]{64})+", entry)
