"""The step benchmark's saved run, and what the recipes and the docs take from it."""

import json
import subprocess
import sys

from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.deepseek_configs import RECIPES
from tests.support.serving import ROOT

SAVED = ROOT / "benchmarks/step/h200.json"


def test_the_recipes_byte_budgets_are_those_of_the_saved_run():
    steps = json.loads(SAVED.read_text())["steps"]
    measured = {step["configuration"]: sum(group["gb"] for group in step["groups"]) for step in steps}
    for name, mod, drafted in (("k2", "exl3", 5), ("hybrid", "hybrid-iq2", 0)):
        budget = load_recipe(catalogue()[RECIPES[mod]]).recipe.model.byte_budget
        assert {each.drafted: each.gb for each in budget}[drafted] == round(measured[name], 1)


def test_the_evidence_has_the_figures_that_the_benchmark_prints():
    command = [sys.executable, "-m", "benchmarks.step", "--load", SAVED]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    rows = [
        line.split(" | ") for line in shown.split("###")[0].splitlines() if line.startswith(("| k2", "| hy"))
    ]
    evidence = (ROOT / "docs/evidence.md").read_text()
    assert len(rows) == 6 and "is an estimate" in shown
    for _, gb, _, launches, step_ms, *_ in rows:
        assert f"| {gb} | {int(launches):,} | {step_ms} |" in evidence
