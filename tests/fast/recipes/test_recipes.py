import json

import jsonschema
import pytest
import yaml

from sparkserve.base.paths import project_root
from sparkserve.recipes.catalogue import catalogue
from sparkserve.recipes.schema import json_schema
from sparkserve.recipes.templates import literal, render
from tests.support.planning import codes, command, only, plan

HEAD = "format: 1\nmodel: {repo: a/b}\n"
TYPED = (
    HEAD
    + """settings:
  MAX_NUM_SEQS: 4
  DRAFT: {default: 5, minimum: 0, maximum: 8}
  THINK: true
  EFFORT: {default: low, choices: [low, high]}
  LABEL: plain
args:
  max-cudagraph-capture-size: "{{ MAX_NUM_SEQS * (DRAFT + 1) }}"
  speculative-config: "{{ {'method': 'mtp', 'num_speculative_tokens': DRAFT} if DRAFT else none }}"
  default-chat-template-kwargs: {thinking: "{{ THINK }}", effort: "{{ EFFORT }}", label: "<{{ LABEL }}>"}
"""
)


@pytest.mark.parametrize("name", catalogue())
def test_every_shipped_recipe_plans_and_fits_the_schema(tmp_path, name):
    result = plan(tmp_path, name, assume_nodes=True)
    assert result.ok, result.findings
    assert all(value.strip() for node in result.launch.nodes for value in node.env.values())
    assert "run-on-spark" not in [item.kind for item in result.launch.recipe.evidence]
    jsonschema.validate(yaml.safe_load(catalogue()[name].read_text()), json_schema())


def test_the_published_schema_is_current():
    published = json.loads((project_root() / "recipes/recipe.schema.json").read_text())
    assert published == json_schema(), "run scripts/generate.py"


def test_templates_keep_their_types(tmp_path):
    result = plan(tmp_path, TYPED, env="DRAFT=2\nTHINK=off\nMAX_NUM_SEQS=6\n")
    assert command(result).startswith(
        "vllm serve a/b --max-cudagraph-capture-size 18 "
        '--speculative-config {"method":"mtp","num_speculative_tokens":2} '
        '--default-chat-template-kwargs {"thinking":false,"effort":"low","label":"<plain>"} '
    )
    assert "--speculative-config" not in command(plan(tmp_path, TYPED, env="DRAFT=0"))


def test_a_users_text_is_never_a_template_or_json(tmp_path):
    text = '{{ 7*7 }}", "x": "; $(y)'
    argv = plan(tmp_path, TYPED, e={"LABEL": text}).launch.nodes[0].argv
    assert json.loads(argv[argv.index("--default-chat-template-kwargs") + 1])["label"] == f"<{text}>"
    assert render(literal(text + "\n\\ \u00e9"), {}, "here") == text + "\n\\ \u00e9"


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("DRAFT=9", "at most 8"),
        ("DRAFT=x", "whole number"),
        ("THINK=2", "true or false"),
        ("EFFORT=max", "low, high"),
    ],
)
def test_a_recipes_setting_is_checked(tmp_path, line, rule):
    assert rule in only(plan(tmp_path, TYPED, env=line), "bad-setting")


@pytest.mark.parametrize(
    ("text", "code", "expected"),
    [
        (HEAD + "setings: {}\n", "unknown-key", "Did you mean settings?"),
        ("format: 1\nmodel:\n  repo: a/b\n  revison: x\n", "unknown-key", "line 4)"),
        (HEAD + "settings:\n  A: {default: 1, choises: [1]}\n", "unknown-key", "Did you mean choices?"),
        (HEAD + "args:\n  seed: 1\n  seed: 2\n", "duplicate-key", "lines 4 and 5"),
        (HEAD + "args:\n  max-logprobs: 1\n  max_logprobs: 2\n", "duplicate-flag", "--max-logprobs"),
        (HEAD + "args:\n  sed: 1\n", "unknown-flag", "line 4"),
        (HEAD + "args:\n  enforce-eager: 'no'\n", "bad-value", "is a switch"),
        (HEAD + "args:\n  seed: [1, 2]\n", "bad-value", "2 values"),
        (HEAD + "args:\n\tseed: 1\n", "bad-yaml", "tabs"),
        (HEAD + "args:\n  seed: {{ A }}\n", "bad-yaml", "in quotes"),
        (HEAD + "args:\n  seed: !!python/name:os.system\n", "bad-yaml", "line 4"),
        (HEAD + "nodes: two\n", "bad-recipe", "nodes is 'two'"),
        (HEAD + "env:\n  A:\n", "empty-env", "A is empty"),
        (HEAD + "mods: [cpu-engin]\n", "unknown-mod", "Did you mean cpu-engine?"),
        (HEAD + "settings: {PORT: 1}\n", "bad-recipe", "Set it in .env"),
        ("format: 2\nmodel: {repo: a/b}\n", "bad-recipe", "format"),
        ("format: 1\nnodes: 1\n", "missing-key", "model"),
        ("- a\n- b\n", "bad-recipe", "not a mapping"),
        ("\n", "bad-recipe", "not a mapping"),
    ],
)
def test_a_mistake_in_a_recipe_is_located(tmp_path, text, code, expected):
    assert expected in only(plan(tmp_path, text), code)


@pytest.mark.parametrize(
    "template",
    [
        "{{ MAX_NUM_SEQ }}",
        "{{ [MISSING] }}",
        "{{ ''.__class__.__mro__ }}",
        "{{ 'a'.center(1000000000) }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a' * 1000000000 }}",
        "{{ 9 ** 99 ** 99 }}",
        "{{ range(10 ** 9) }}",
        "{% for a in range(9) %}{{ a }}{% endfor %}",
        "{{ 1 / 0 }}",
        "{{ " + "(" * 4000 + " }}",
    ],
)
def test_templates_are_strict_and_bounded(tmp_path, template):
    text = HEAD + f"settings: {{MAX_NUM_SEQS: 1}}\nargs:\n  chat-template: {json.dumps(template)}\n"
    assert "line 5" in only(plan(tmp_path, text), "bad-template")


def bomb():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "a0: &a0 x\n" + "\n".join(levels) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        bomb(),
        "a: &a [*a]\n",
        "a: " + "[" * 200 + "]" * 200 + "\n",
        f"a: &a {'x' * 500_000}\nb: [{'*a,' * 999}]\n",
    ],
    ids=["aliases", "cycle", "depth", "long text"],
)
def test_yaml_bombs_are_refused(tmp_path, text):
    assert codes(plan(tmp_path, text)) == ["yaml-too-complex"]


def test_an_oversized_recipe_is_refused(tmp_path):
    assert codes(plan(tmp_path, HEAD + "#" * 1_000_000)) == ["file-too-large"]


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    assert command(plan(tmp_path, "\ufeff" + TYPED.replace("\n", " \r\n"))) == command(plan(tmp_path, TYPED))


@pytest.mark.parametrize("name", ["dmeo", "x" * 300])
def test_an_unknown_recipe_is_reported_beside_the_other_findings(tmp_path, name):
    result = plan(tmp_path, name, env="PORT=")
    assert codes(result) == ["empty-env", "unknown-recipe"]
    assert ("Did you mean demo?" in result.findings[0].fix) == (name == "dmeo")
    assert result.as_json()["nodes"] == []
