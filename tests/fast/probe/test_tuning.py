"""How `tune` plans, ranks and shows its trials. tests/integration/probe/test_tune.py boots them."""

import json
from xml.etree import ElementTree

import pytest

from sparkserve.base.findings import Refusal, error
from sparkserve.cli.main import main
from sparkserve.probe.tuning.display import ranking_markdown, ranking_plot
from sparkserve.probe.tuning.journal import Journal, estimate, read_journal
from sparkserve.probe.tuning.ranking import rank
from sparkserve.probe.tuning.trial import Trial
from tests.support.measurements import benchmark, scored

DECODE = "decode_tok_s"


def trial(name, runs, loss=2.0, metric=DECODE, **more):
    fields = {"benchmark": benchmark(runs, metric), "evaluation": loss and scored([loss] * 4)}
    return Trial(values={"X": name}, key=name, **fields | more)


def order(ranking):
    return [each.trial.key for each in ranking.standings]


def test_the_fastest_wins_and_noise_is_called_noise():
    broken = Trial(values={"X": "<d>"}, key="d", findings=[error("oom", "it ran out of *memory*", "")])
    trials = [trial("a", [40, 41, 39], is_current=True), broken, trial("b", [50, 51, 49])]
    ranking = rank([*trials, trial("c", [48, 50, 46])], DECODE)
    assert (order(ranking), ranking.unranked, ranking.is_worth_keeping) == (["b", "c", "a"], [broken], True)
    text = ranking_markdown(ranking)
    assert "-4.0%, within noise; about 8 more runs" in text and "-20.0%, worse" in text
    assert "do not tell it from every other trial" in text
    assert "- `X=<d>`: it ran out of \\*memory\\* (oom)" in text
    assert "`X=b` wins." in ranking_markdown(rank(trials, DECODE))
    drawn = [node.text for node in ElementTree.fromstring(ranking_plot(ranking, "mine"))]
    assert {"1. X=b", "3. X=a", "not ranked: X=<d>", "50.0", "40.0"} <= set(drawn)


def rounds(name, *speeds, **more):
    return [trial(name, [speed] * 3, round=number, **more) for number, speed in enumerate(speeds, 1)]


def test_rounds_tell_a_lucky_boot_from_a_better_setting():
    current, lucky = rounds("a", 50, 55, 52, is_current=True), rounds("b", 54, 51, 53)
    once = rank([current[0], *lucky], DECODE)
    assert once.is_worth_keeping and "--rounds 3 tests that" in ranking_markdown(once)
    thrice = rank([*current, *lucky], DECODE)
    assert (thrice.is_worth_keeping, thrice.standings[0].runs) == (False, pytest.approx([54, 51, 53]))
    assert "these rounds do not tell it from the current" in ranking_markdown(thrice)
    assert ranking_markdown(rank([*current, *rounds("c", 70, 74, 72)], DECODE)).endswith("`X=c` wins.")


def test_a_fault_in_a_later_round_counts():
    lost = Trial(values={"X": "b"}, key="b", round=2, findings=[error("oom", "no memory", "")])
    looping = trial("c", [90], round=2, failed_checks=["repetition"])
    ranking = rank([*rounds("a", 50, 51), trial("b", [99]), lost, trial("c", [90]), looping], DECODE)
    assert order(ranking) == ["a", "c"] and "- `X=b`: in round 2, no memory" in ranking_markdown(ranking)


def test_a_shorter_wait_is_better():
    trials = [trial(name, runs, metric="ttft_s") for name, runs in (("a", [2, 2]), ("b", [1, 1]))]
    assert order(rank(trials, "ttft_s")) == ["b", "a"]


@pytest.mark.parametrize("runs", [[50, 53, 47], [60]])
def test_a_gain_that_may_be_chance_is_not_offered(runs):
    ranking = rank([trial("a", [48, 51, 45], is_current=True), trial("b", runs)], DECODE)
    assert (order(ranking), ranking.is_worth_keeping) == (["b", "a"], False)


@pytest.mark.parametrize(
    ("fields", "flaw"),
    [
        ({"loss": 2.1}, "0.1000 higher"),
        ({"loss": None}, "could not be scored"),
        ({"failed_checks": ["repetition"]}, "fails repetition"),
    ],
)
def test_speed_does_not_make_up_for_worse_answers(fields, flaw):
    ranking = rank([trial("fast", [90, 91], **fields), trial("sound", [50, 51])], DECODE)
    assert order(ranking) == ["sound", "fast"] and flaw in ranking.standings[1].flaw


def test_a_server_without_logprobs_can_be_tuned_and_one_with_nan_cannot():
    assert rank([trial("a", [50], None), trial("b", [60], None)], DECODE).winner.trial.key == "b"
    assert rank([trial("a", [50], None, findings=[error("bad-logprobs", "", "")])], DECODE).winner is None


def test_a_benchmark_with_failures_is_not_ranked():
    failing = benchmark([99, 99]).model_copy(update={"findings": [error("failed-requests", "", "")]})
    assert order(rank([trial("a", [1], benchmark=failing), trial("b", [50])], DECODE)) == ["b"]


def test_only_shared_cases_count_and_each_alike():
    def with_cases(name, speeds):
        results = [benchmark([speed], size=size).results[0] for size, speed in speeds.items()]
        return trial(name, [1], benchmark=benchmark().model_copy(update={"results": results}))

    ranking = rank([with_cases("a", {1: 100, 2: 1, 3: 9999}), with_cases("b", {1: 72, 2: 2})], DECODE)
    assert [(each.trial.key, round(each.figure, 6)) for each in ranking.standings] == [("b", 12), ("a", 10)]


def test_only_an_unfinished_journal_is_resumed(tmp_path):
    done, path = trial("a", [50, 51]), tmp_path / "new/journal"
    Journal(trials=[done]).save(path)
    assert read_journal(path).resumed(Trial(values={}, key="a")) == done
    assert read_journal(path).resumed(Trial(values={}, key="b")) is None
    assert Journal(finished=True, trials=[done]).resumed(done) is None
    path.write_text(path.read_text()[:99])
    with pytest.raises(Refusal, match="--fresh"):
        read_journal(path)


def test_the_estimate_goes_by_what_has_been_seen():
    assert "first trial will show" in estimate(3, 4, [], None)
    assert "about 1:20:00 for the boots" in estimate(3, 4, [], 1200)
    seen = [trial("a", [1], boot_s=600, measuring_s=60)]
    assert estimate(2, 3, seen, 1200) == "2 trials and 3 boots to go: about 0:32:00."


@pytest.fixture
def plan(capsys, monkeypatch, tmp_path):
    for name in ("SPARKSERVE_STATE", "SPARKSERVE_HOME", "SPARKSERVE_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / ".env").touch()

    def plan(*tried, recipe="demo"):
        options = [f"--config={tmp_path}/.env", "--dry-run", "--json", *(f"--try={each}" for each in tried)]
        main(["tune", recipe, *options])
        return json.loads(capsys.readouterr().out)

    return plan


def test_every_combination_that_plans_is_a_trial(plan):
    flags = """EXTRA_VLLM_ARGS="--override-generation-config '{""a"":1,""b"":2}'\""""
    trials = plan("MAX_NUM_SEQS=4, 8,0", "MAX_NUM_SEQS=8", flags, "EXTRA_VLLM_ARGS=--seed 1")["trials"]
    assert [tuple(each.values()) for each in trials] == [
        (count, flags)
        for count in "48"
        for flags in ("""--override-generation-config '{"a":1,"b":2}'""", "--seed 1")
    ]


@pytest.mark.parametrize(
    ("tried", "code"),
    [
        ("MAX_NUM_SEQ=4,8", "misspelt-setting"),
        ("GPU_MEMORY_UTILIZATION=0.5,0.6", "unused-setting"),
        ("MAX_NUM_SEQS=4,04", "no-effect"),
        ("MAX_NUM_SEQS=x,y", "bad-setting"),
    ],
)
def test_a_tuning_that_could_show_nothing_is_refused(plan, tried, code):
    assert plan(tried)["findings"][0]["code"] == code


def test_a_model_that_does_not_chat_is_refused_before_any_boot(plan, tmp_path):
    (path := tmp_path / "mine.yaml").write_text("format: 1\nmodel: {repo: a/b}\ncapabilities: [embedding]\n")
    assert plan("MAX_NUM_SEQS=4,8", recipe=str(path))["findings"][0]["code"] == "not-a-chat-model"


@pytest.mark.parametrize(
    "tried",
    ["A", "A=", "A=1,,2", "A=1", "=1,2", 'A="1,2', "API_KEY=a,b", f"A={','.join(map(str, range(65)))}"],
)
def test_a_bad_list_is_bad_usage(plan, tried):
    with pytest.raises(SystemExit, match="2"):
        plan(tried)
