"""The settings that save bytes, and the choice of a draft's length."""

import random

import pytest

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Refusal
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import read_request
from sparkserve_mods.lean.draft_length import Acceptance, best_length, step_cost
from sparkserve_mods.lean.levers import Levers, read_levers

CODE, PROSE = 0.855, 0.48
"""The chances for each drafted token that give the published 4.19 and 1.9 tokens a step."""


def planned_levers(folder, recipe="deepseek-v4-flash-exl3-k2", **settings):
    overrides = [Entry(name, value, "the test") for name, value in settings.items()]
    request = read_request(recipe, {"CUTE_DSL_ARCH": "sm_121a"}, folder=folder, overrides=overrides)
    return read_levers(make_plan(request).accepted().nodes[0].env)


@pytest.mark.parametrize("recipe", ["deepseek-v4-flash-exl3-k2", "deepseek-v4-flash-hybrid-iq2"])
def test_by_default_only_the_levers_that_keep_the_answers_are_on(tmp_path, recipe):
    levers = planned_levers(tmp_path, recipe)
    assert levers == Levers(lean_step=True, adaptive_draft=True) and not levers.lossy


def test_each_setting_reaches_the_mod(tmp_path):
    settings = {"DENSE_BITS": "4", "DENSE_SCOPE": "all", "LEAN_STEP": "false", "ADAPTIVE_DRAFT": "false"}
    assert planned_levers(tmp_path, **settings) == Levers(dense_bits=4, all_batches=True)


def test_other_bits_are_refused_by_the_plan_and_by_the_mod(tmp_path):
    with pytest.raises(Refusal, match="DENSE_BITS"):
        planned_levers(tmp_path, DENSE_BITS="5")
    with pytest.raises(Refusal, match=r"(?s)SPARKSERVE_DENSE_BITS is '5'.*8, 6, 4"):
        read_levers({"SPARKSERVE_DENSE_BITS": "5"})


def test_a_recipe_without_the_settings_gets_the_defaults(tmp_path):
    assert read_levers({}) == planned_levers(tmp_path)


def simulate(rates, adaptive=True):
    """One request whose drafted tokens are accepted at each step's rate. Gives its speed and its lengths."""
    chance, request, tokens, lengths = random.Random(0), Acceptance(), 0, []
    for rate in rates:
        lengths.append(best_length([request], 5) if adaptive else 5)
        verdicts = [chance.random() < rate for _ in range(5)][: lengths[-1]]
        accepted = [*verdicts, False].index(False)
        request.observe(lengths[-1], accepted)
        tokens += 1 + accepted
    return tokens / sum(step_cost(1, length) for length in lengths), lengths


@pytest.mark.parametrize(("rate", "least_gain"), [(0.0, 1.3), (PROSE, 1.07), (0.7, 0.99), (CODE, 0.995)])
def test_shorter_drafts_win_on_prose_and_cost_code_nothing(rate, least_gain):
    assert simulate([rate] * 2000)[0] > least_gain * simulate([rate] * 2000, adaptive=False)[0]


def test_the_length_follows_a_request_from_prose_into_code():
    _, lengths = simulate([0.1] * 200 + [0.95] * 100)
    assert lengths[0] == 5 and set(lengths[100:200]) == {1} and set(lengths[240:]) == {5}


def test_a_batch_weighs_its_requests():
    good, poor = Acceptance(90, 10), Acceptance(20, 80)
    assert best_length([poor] * 4, 5) == 1 < best_length([good, poor], 5) <= best_length([good] * 4, 5) == 5
    assert best_length([good], 3) == 3
