"""Every GPU recipe on our image goes through the simulated start, as far as its evidence says."""

import re

import pytest

from tests.support.catalogue_configs import ON_OUR_GPU_IMAGE, RECIPES
from tests.support.dry_boot import BootFailed, boot_recipe

PASSES = "passes the simulated start"
STOPS = re.compile(r"simulated start stops at `([^`]+)`")
# A recipe sets no bounds on these. 64 requests are past every size at which a kernel for decoding gives way.
UNBOUNDED = {
    "minimum": {"MAX_MODEL_LEN": 256, "MAX_NUM_SEQS": 1, "MAX_NUM_BATCHED_TOKENS": 2048},
    "maximum": {"MAX_NUM_SEQS": 64, "MAX_NUM_BATCHED_TOKENS": 16384},
}


def extreme(name, end):
    recipe = RECIPES[name]
    bounds = {key: getattr(recipe.setting(key), end) for key in recipe.settings}
    bounded = {key: type(recipe.setting(key).default)(at) for key, at in bounds.items() if at is not None}
    return UNBOUNDED[end] | ({"MAX_MODEL_LEN": "auto"} if end == "maximum" else {}) | bounded


@pytest.mark.parametrize("end", ["default", "minimum", "maximum"])
@pytest.mark.parametrize("name", ON_OUR_GPU_IMAGE)
def test_the_start_ends_as_the_evidence_says(tmp_path, name, end):
    [claim] = [entry.detail for entry in RECIPES[name].evidence if entry.kind == "flags-accepted"]
    settings = {} if end == "default" else extreme(name, end)
    if stop := STOPS.search(claim):
        with pytest.raises(BootFailed, match=re.escape(stop[1])):
            boot_recipe(name, tmp_path, settings)
        return
    assert PASSES in claim

    boot = boot_recipe(name, tmp_path, settings)

    assert boot.captured
    assert boot.longest_prompt == boot.context - 1
