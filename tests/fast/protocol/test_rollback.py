"""After `image rollback`, today's launcher sends its specs to the entrypoint of an earlier image."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest

from sparkserve.container import entry
from sparkserve.protocol.first_release import split, with_addition
from sparkserve.protocol.spec import SPEC_VARIABLE, NodeSpec
from sparkserve.recipes.catalogue import catalogue, load_recipe
from tests.support.planning import plan

# The first entrypoint refuses a recipe outside this schema, and any other mod, module or setting.
FIRST_RECIPE = jsonschema.Draft202012Validator(
    json.loads(Path(__file__).with_name("first_release.schema.json").read_text())
)
FIRST_MODS = {
    *("cpu-engine", "eagle3-int4-embedding", "engram-disk", "exl3", "hybrid-iq2"),
    *("minimax-m3-indexer", "minimax-m3-reasoning"),
}
NEEDED_LATER_MODS = {"packed-kv", "minimax-m3-packed-kv"}
"""Recipes that came after the first release cannot be served without these, so its image must refuse them."""
FIRST_MODULES = re.compile(
    r"sampling|topk|norm|page|gemm(-fp8|-fp4|-mxfp8)?|quantize-(fp4|mxfp8)|fused-moe|sparse-mla"
    r"|attention-(64|128|256)-(bf16|fp8)"
)
ON_OUR_IMAGE = [name for name, path in catalogue().items() if not load_recipe(path).recipe.image]

LATER_RECIPE = {
    "format": 1,
    "model": {"repo": "a/b", "mirror": "c/d"},
    "colour": {"of": "red"},
    "settings": {"A": 1, "B": {"default": 2, "unit": "s"}},
    "args": {"seed": {"any": ["thing"]}},
    "warmup": ["later-kernel", "norm"],
    "capabilities": ["chat", "telepathy", "tools"],
    "evidence": [
        {"kind": "engine-on-the-moon", "detail": "x"},
        {"kind": "reported", "detail": "y", "date": "today"},
    ],
}


def spec_of(tmp_path, name, **options):
    launch = plan(tmp_path, name, assume_nodes=True, **options).accepted()
    return NodeSpec.of(launch, launch.nodes[0])


def from_a_later_launcher(spec):
    later = {"recipe": LATER_RECIPE, "supervision": {"max_restarts": 1, "memory_check": False, "nap": 3}}
    fields, additions = split(spec.model_dump(mode="json") | later)
    return json.dumps({**fields, "additions": additions})


@pytest.mark.parametrize("name", ON_OUR_IMAGE)
def test_the_first_image_can_read_each_spec_and_todays_loses_nothing(tmp_path, name):
    spec = spec_of(tmp_path, name, e={"HOST_RESERVE_GIB": "6", "MAX_RESTARTS": "2"})
    sent = json.loads(spec.encode())
    FIRST_RECIPE.validate(sent["recipe"])
    assert set(sent["recipe"].get("mods", ())) <= FIRST_MODS | NEEDED_LATER_MODS
    assert all(map(FIRST_MODULES.fullmatch, sent["recipe"].get("warmup", ())))
    assert sent["supervision"] == {"max_restarts": 2}
    assert NodeSpec.decode(spec.encode()).model_dump() == spec.model_dump()


def test_additions_of_every_sort_travel_apart_and_return_to_their_places():
    whole = {"name": "x", "recipe": LATER_RECIPE, "supervision": {"nap": 3}}
    fields, additions = split(whole)
    FIRST_RECIPE.validate(fields["recipe"])
    assert (fields["recipe"]["warmup"], fields["supervision"]) == (["norm"], {})
    for addition in additions:
        fields = with_addition(fields, addition)
    assert fields == whole


def test_an_image_takes_the_additions_that_it_knows_and_names_the_others(tmp_path):
    spec = NodeSpec.decode(from_a_later_launcher(spec_of(tmp_path, "qwen3-4b")))
    assert (spec.supervision.max_restarts, spec.supervision.memory_check) == (1, False)
    assert (spec.recipe.warmup, spec.recipe.capabilities) == (["norm"], ["chat", "tools"])
    assert [each.kind for each in spec.recipe.evidence] == ["reported"]
    assert [each.split()[0] for each in spec.ignored] == [
        *("recipe.model.mirror", "recipe.colour", "recipe.settings.B.unit", "recipe.warmup"),
        *("recipe.capabilities", "recipe.evidence.date", "recipe.evidence", "supervision.nap"),
    ]


def test_the_entrypoint_warns_of_what_it_ignores(tmp_path, monkeypatch):
    text = from_a_later_launcher(spec_of(tmp_path, "qwen3-4b"))
    monkeypatch.setattr(os, "environ", {SPEC_VARIABLE: text, "CUTE_DSL_ARCH": "sm_121a"})
    [finding] = [each for each in entry.validate(None).findings if each.code == "image-older"]
    assert finding.level == "warning" and "supervision.nap (3)" in finding.message
