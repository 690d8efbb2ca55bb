"""The planner's steps leave their inputs alone, and do no work twice."""

from dataclasses import replace

import pytest

from sparkserve.base.findings import error
from sparkserve.flags.table import TABLE_FILE, locked_table
from sparkserve.flags.words import FlagSource
from sparkserve.plan import adapt
from sparkserve.plan.address import plan_access, settle_address
from sparkserve.plan.command import build_command
from sparkserve.plan.container_options import Published
from sparkserve.plan.image_choice import Engine
from sparkserve.plan.pitfalls import advise
from sparkserve.plan.request import read_request
from sparkserve.recipes.settings import recipe_values
from sparkserve.settings.resolve import resolve_settings
from tests.support.foreign import eugr
from tests.support.planning import ARCH, plan


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / ".env").write_text("MAX_NUM_SEQS=3\nAPI_KEY=a-long-key\nEXTRA_VLLM_ARGS=--seed 1\n")
    request = read_request("qwen3-4b", ARCH, folder=tmp_path, passthrough=["--max-logprobs", "2"])
    resolved = resolve_settings(request.entries, request.inherited)
    adapted = adapt.adapt_recipe(request.loaded, request, resolved.settings, resolved.given, 1)
    values = recipe_values(adapted.loaded.recipe, adapted.given, resolved.settings, adapted.table)
    return build_command(request, adapted, resolved.settings, values).arguments


def test_each_planned_flag_knows_its_source(arguments):
    sources = {name: argument.source for name, argument in arguments.flags.items()}
    assert None not in sources.values()
    assert sources.items() >= {
        ("--tool-call-parser", FlagSource.RECIPE),
        ("--max-num-seqs", FlagSource.SETTING),
        ("--seed", FlagSource.EXTRA_ARGS),
        ("--max-logprobs", FlagSource.AFTER_DASHES),
        ("--port", FlagSource.DEFAULT),
        ("--middleware", FlagSource.KEY_CHECK),
    }


def test_settling_the_address_leaves_its_input_alone_and_the_earlier_function_does_not(arguments):
    ports = (Published.parse("9000:8000"),)
    access, settled = settle_address(arguments, ports, 8000, True)
    assert (arguments.value("--host"), settled.value("--host")) == ("127.0.0.1", "0.0.0.0")
    assert plan_access(arguments, ports, 8000, True) == access
    assert arguments.words() == settled.words()


@pytest.mark.parametrize("seen", ["unseen", Engine("sha256:1", TABLE_FILE.read_text(), True, False, None)])
def test_a_plan_translates_a_foreign_file_once_with_its_images_table(tmp_path, monkeypatch, seen):
    tables, read_foreign = [], adapt.read_foreign

    def counting(source, path, table, choices):
        tables.append(table)
        return read_foreign(source, path, table, choices)

    monkeypatch.setattr(adapt, "read_foreign", counting)
    assert plan(tmp_path, eugr(container="vllm-node"), image=seen).ok
    assert tables == [seen.table if isinstance(seen, Engine) else replace(locked_table(), exact=False)]


def test_an_override_that_changes_the_image_changes_the_table_that_reads_the_command(tmp_path, monkeypatch):
    tables, read_foreign = [], adapt.read_foreign
    monkeypatch.setattr(adapt, "read_foreign", lambda *given: tables.append(given[2]) or read_foreign(*given))
    seen = Engine("sha256:1", TABLE_FILE.read_text(), True, False, None)
    recipe = eugr(more="overrides: [{when: {nodes: 1}, container: vllm-node}]", version=2)
    assert plan(tmp_path, recipe, image=seen).accepted().recipe.image.name == "vllm-node"
    assert tables[-1] == seen.table


def test_advise_still_knows_what_only_forks_have():
    assert "only a fork" in advise(error("unknown-flag", "no flag --mxfp4-layers", "Remove it.")).fix
    assert "engram-disk" in advise(error("unknown-json-key", "the key 'table_memory'", "Remove it.")).fix
    assert advise(error("unknown-flag", "no flag --other", "Remove it.")).fix == "Remove it."
