"""After `image rollback`, today's launcher sends its orders to the entrypoint of an earlier image."""

import json

import pytest

from sparkserve.protocol.spec import NodeSpec
from sparkserve.recipes.catalogue import catalogue, load_recipe
from sparkserve.recipes.warmup import ATTENTION, MODULES
from tests.support.planning import plan

# That entrypoint refuses any other field of a recipe, and any other mod.
FIRST_FIELDS = {
    *("format", "description", "model", "drafter", "device", "nodes", "cluster_only", "max_nodes", "image"),
    *("wheels", "mods", "script_mods", "settings", "args", "essential", "env", "warmup", "capabilities"),
    *("cautions", "evidence"),
}
FIRST_MODS = {
    *("cpu-engine", "eagle3-int4-embedding", "engram-disk", "exl3", "hybrid-iq2"),
    *("minimax-m3-indexer", "minimax-m3-reasoning"),
}
ON_OUR_IMAGE = [name for name, path in catalogue().items() if not load_recipe(path).recipe.image]


@pytest.mark.parametrize("name", ON_OUR_IMAGE)
def test_the_first_image_can_read_each_order_and_todays_keeps_the_warm_up(tmp_path, name):
    launch = plan(tmp_path, name, assume_nodes=True).accepted()
    order = NodeSpec.of(launch, launch.nodes[0])
    sent = json.loads(order.encode())["recipe"]
    assert sent.keys() <= FIRST_FIELDS, "send the new field beside the recipe, as order.py does"
    assert set(sent.get("mods", ())) <= FIRST_MODS
    assert all(module in MODULES or ATTENTION.fullmatch(module) for module in sent.get("warmup", ()))
    assert sorted(NodeSpec.decode(order.encode()).recipe.warmup) == sorted(launch.recipe.warmup)
