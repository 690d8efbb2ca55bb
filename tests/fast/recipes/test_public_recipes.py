"""Other people's published recipes. They are data: nothing here executes them."""

import json
from functools import cache
from pathlib import Path

import pytest

from sparkserve.base.paths import project_root
from sparkserve.flags.layer import from_words
from sparkserve.flags.table import locked_table
from sparkserve.plan.convert import convert
from sparkserve.recipes.catalogue import load_recipe
from tests.support.planning import plan

PUBLIC = project_root().parent / "shared/recipes"
pytestmark = [
    pytest.mark.public_recipes,
    pytest.mark.skipif(not PUBLIC.is_dir(), reason=f"the public recipes are not in {PUBLIC}"),
]

DEFECTS = {
    "saumen__spark-vllm-docker/recipes/qwen3.5-122b-int4-autoround.yaml": "missing-backslash",
    "wentbackward__spark-vllm-docker/recipes/qwen3.5-27b-opus-v2-fp8.yaml": "bad-json",
    "wentbackward__spark-vllm-docker/recipes/qwen3.5-9b-nvfp4.yaml": "trailing-comment",
    "a3refaat__spark-vllm-docker/recipes/nemotron-3-super-nvfp4.yaml": "duplicate-flag",
}
# True of one machine without the files' mods, and no fault of theirs.
CIRCUMSTANCES = {"missing-mod", "too-few-nodes", "weights-do-not-fit"}


@cache
def solo_plans():
    files = sorted(PUBLIC.rglob("*.y*ml"))
    return {str(file.relative_to(PUBLIC)): plan(PUBLIC, str(file), solo=True) for file in files}


def meaning(words):
    """By our reader, which tests/engine holds to vLLM's parser."""
    layer, _ = from_words(words, "", locked_table(), Path())

    def value(text):
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {name: (argument.on, list(map(value, argument.values))) for name, argument in layer.items()}


def test_every_argument_of_eugrs_runner_is_kept():
    recorded = list(map(json.loads, (PUBLIC / "EXPECTED_SOLO_ARGV.jsonl").read_text().splitlines()))
    assert len(recorded) == 86
    for theirs in recorded:
        argv = solo_plans()[theirs["file"]].launch.nodes[0].argv
        assert list(argv[:3]) == theirs["argv"][:3]
        ours, expected = meaning(argv[3:]), meaning(theirs["argv"][3:])
        assert {name: ours.get(name) for name in expected} == expected, theirs["file"]
        assert theirs["shell_error"] or ours.keys() - expected.keys() <= {
            "--host",
            "--port",
            "--gpu-memory-utilization",
        }


def test_only_real_defects_are_refused():
    for file, result in solo_plans().items():
        found = {finding.code for finding in result.findings}
        errors = {finding.code for finding in result.findings if finding.level == "error"}
        assert result.launch, file
        assert (result.launch.nodes[0].argv[0] == "sglang") == (
            "runtime: sglang" in (PUBLIC / file).read_text()
        )
        assert errors - CIRCUMSTANCES <= {DEFECTS.get(file)}, file
        assert found & set(DEFECTS.values()) == {DEFECTS.get(file)} - {None}, file


def test_converted_files_plan_the_same_command(tmp_path):
    usable = [file for file, result in solo_plans().items() if result.launch and file not in DEFECTS]
    for file in usable[::3]:
        theirs = plan(tmp_path, str(PUBLIC / file), assume_nodes=True).launch
        ours = plan(tmp_path, convert(load_recipe(PUBLIC / file))[0], assume_nodes=True).launch
        assert [(node.argv[2], meaning(node.argv[3:]), node.env) for node in ours.nodes] == [
            (node.argv[2], meaning(node.argv[3:]), node.env) for node in theirs.nodes
        ], file
