"""The real model's shapes, with no data, through the model classes that a Spark uses."""

import pytest

from tests.support.deepseek_configs import RECIPES, real_config
from tests.support.deepseek_headers import LAYOUTS, expected_headers, size_of, write_hollow
from tests.support.simulated_spark import SimulatedSpark, recipe_argv
from tests.support.tiny_deepseek import save_tokenizer


@pytest.mark.parametrize("mod", RECIPES)
def test_the_real_shapes_fill_the_model_with_one_copy_of_the_experts(tmp_path, mod):
    headers = expected_headers(mod, real_config(mod))
    write_hollow(tmp_path, real_config(mod), headers, shards=17)
    save_tokenizer(tmp_path, 512)
    assert LAYOUTS[mod].check(tmp_path) == []
    stored = sum(size_of(*header) for name, header in headers.items() if ".experts." in name)

    with SimulatedSpark(tmp_path / "cache") as spark:
        for ranks in (1, 2):
            argv = [
                *recipe_argv(RECIPES[mod], tmp_path),
                f"--tensor-parallel-size={ranks}",
                f"--nnodes={ranks}",
            ]
            held = 0
            for drafter in (False, True) if mod == "exl3" else (False,):
                parameters = spark.load(argv, drafter=drafter, rank=ranks - 1, meta=True).parameters
                held += sum(tensor.nbytes for name, tensor in parameters.items() if "routed_experts" in name)
            # Each rank holds some of EXL3's scale vectors whole.
            assert held == pytest.approx(stored / ranks, rel=0.005)
