"""vLLM's own parser and engine configuration take every GPU recipe on our image, on a simulated sm_121.

No checkpoint is downloaded. Each `config.json` has the model's architecture and quantization.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tests.support import catalogue_configs
from tests.support.big_models import become_spark
from tests.support.catalogue_configs import ON_OUR_GPU_IMAGE, RECIPES
from tests.support.planning import plan

FP4 = "deepseek-r1-0528-qwen3-8b-fp4"


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    arguments = (tmp_path_factory.mktemp("vllm"),)
    with ProcessPoolExecutor(1, get_context("spawn"), become_spark, arguments) as spark:
        yield lambda argv, mods=(): spark.submit(catalogue_configs.describe, argv, mods).result()


def command_for(name, folder):
    recipe = RECIPES[name]
    model = catalogue_configs.write(recipe.model.repo, folder / "model")
    launch = plan(folder, name, e={"MODEL_PATH": str(model), "API_KEY": "a-long-key"}, assume_nodes=True)
    argv = list(launch.accepted().nodes[0].argv)
    if recipe.drafter:
        drafter = catalogue_configs.write(recipe.drafter.repo, folder / "drafter")
        argv = [word.replace(json.dumps(recipe.drafter.repo), json.dumps(str(drafter))) for word in argv]
    return argv


@pytest.mark.parametrize("name", ON_OUR_GPU_IMAGE)
def test_the_engine_configuration_builds(configure, tmp_path, name):
    recipe = RECIPES[name]
    engine = configure(command_for(name, tmp_path), recipe.mods)
    assert engine["quantization"] == catalogue_configs.MODELS[recipe.model.repo].quantization
    assert engine["ranks"] == recipe.nodes
    assert engine["length"] == recipe.setting("MAX_MODEL_LEN").default


def test_the_fp4_checkpoint_needs_its_override(configure, tmp_path):
    argv = command_for(FP4, tmp_path)
    assert configure(argv)["cache"] == "fp8_e4m3"
    position = argv.index("--hf-overrides")
    assert configure(argv[:position] + argv[position + 2 :])["quantization"] is None
