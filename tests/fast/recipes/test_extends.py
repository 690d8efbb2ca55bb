"""A recipe that holds only what differs from another."""

import pytest

from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.foreign import eugr, flags
from tests.support.planning import command, only, plan

BASE = """\
format: 1
model: {repo: org/model, revision: abc, size_gb: 1}
settings:
  DRAFT: {default: 3, maximum: 8, description: Tokens}
  LABEL: one
args: {seed: "{{ DRAFT }}", max_logprobs: 5, enforce-eager: true, response-role: "{{ LABEL }}"}
env: {A: 1, B: 2}
evidence: [{kind: reported, detail: It ran}]
"""


@pytest.fixture(autouse=True)
def base(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE)
    return tmp_path / "base.yaml"


def test_every_shipped_recipe_can_be_extended_without_a_change(tmp_path):
    for name, path in catalogue().items():
        (tmp_path / "mine.yaml").write_text(f"extends: {name}\n")
        own = {"description": f"Based on {name}", "evidence": []}
        assert load_recipe(tmp_path / "mine.yaml").recipe == load_recipe(path).recipe.model_copy(update=own)


def test_mappings_merge_and_null_removes(tmp_path):
    text = "extends: base\nsettings: {DRAFT: 5, LABEL: 3.10}\n"
    text += "args: {max-logprobs: 7, enforce-eager: }\nenv: {A: }\n"
    result = plan(tmp_path, text)
    found, env = flags(result), result.accepted().nodes[0].env
    assert (found["--seed"], found["--max-logprobs"], found["--response-role"]) == ("5", "7", "3.10")
    assert "--enforce-eager" not in found and "A" not in env and env["B"] == "2"
    assert "at most 8" in only(plan(tmp_path, text, e={"DRAFT": "9"}), "bad-setting")


def test_a_key_that_has_lost_its_last_entry_changes_nothing(tmp_path):
    assert command(plan(tmp_path, "extends: base\nargs:\nsettings:\n")) == command(plan(tmp_path, "base"))


def test_another_model_inherits_no_revision(tmp_path):
    assert "--revision" not in flags(plan(tmp_path, "extends: base\nmodel: {repo: org/other}\n"))
    assert "org/model --revision def" in command(plan(tmp_path, "extends: base\nmodel: {revision: def}\n"))


def test_a_mistake_names_the_file_that_has_it(tmp_path, base):
    (tmp_path / "middle.yaml").write_text("extends: base\n")
    assert "mine.yaml, line 2" in only(plan(tmp_path, "extends: middle\nargs: {sead: 1}\n"), "unknown-flag")
    base.write_text(BASE.replace("max_logprobs", "max_logprob5"))
    assert "base.yaml, line 6" in only(plan(tmp_path, "extends: middle\nargs: {seed: 1}\n"), "unknown-flag")


def test_a_recipe_may_extend_the_one_whose_name_it_takes(tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/qwen3-4b.yaml").write_text("extends: qwen3-4b\nargs: {seed: 9}\n")
    assert {"--seed": "9", "--tool-call-parser": "hermes"}.items() <= flags(plan(tmp_path)).items()


def test_mods_are_found_beside_the_file_that_names_them(tmp_path):
    (tmp_path / "far/mods/m").mkdir(parents=True)
    (tmp_path / "far/mods/m/run.sh").touch()
    (tmp_path / "far/one.yaml").write_text(BASE + "script_mods: [m]\n")
    assert plan(tmp_path, "extends: far/one\n").accepted().recipe.script_mods == [
        str(tmp_path / "far/mods/m")
    ]


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ("extends: mine", "bad-extends", "circle"),
        ("extends: circle", "bad-extends", "circle"),
        ("extends: [base]", "bad-extends", "Name one recipe"),
        ("extends:", "bad-extends", "Name one recipe"),
        ("extends: theirs", "bad-extends", "convert"),
        ("extends: qwen3-4", "unknown-recipe", "mine.yaml, line 1"),
        ("extends: base\nsettings: [1]", "bad-recipe", "line 2"),
        ("extends: base\nsettings: {DRAFT: [1]}", "bad-recipe", "line 2"),
        ("format: 1\nmodel: {repo: a/b}\nextend: base", "unknown-key", "Did you mean extends?"),
    ],
)
def test_what_cannot_be_extended(tmp_path, text, code, said):
    (tmp_path / "circle.yaml").write_text("extends: mine\n")
    (tmp_path / "theirs.yaml").write_text(eugr())
    assert said in only(plan(tmp_path, f"{text}\n"), code)
