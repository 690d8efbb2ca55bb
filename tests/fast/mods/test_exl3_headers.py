"""The header check of checkpoints in exllamav3's own layout, and the recipe that is chosen for one."""

import subprocess
import sys

import pytest
import yaml

from sparkserve.cli.main import main
from sparkserve.recipes.mods import has_selftest
from sparkserve.recipes.schema import Recipe
from sparkserve_mods.exl3.check import check, read_inventory
from tests.support.deepseek_configs import tiny_config
from tests.support.deepseek_headers import expected_headers, write_hollow
from tests.support.described_models import QWEN3_8B, errors, reported

CONFIG = QWEN3_8B | {"quantization_config": {"quant_method": "exl3", "bits": 2.7}}
QUERY, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


def matrix(name, inputs=256, outputs=128, rate=4, codebook="mul1"):
    return {
        f"{name}.trellis": ("I16", (inputs // 16, outputs // 16, round(16 * rate))),
        f"{name}.suh": ("F16", (inputs,)),
        f"{name}.svh": ("F16", (outputs,)),
        **({f"{name}.{codebook}": ("I32", ())} if codebook else {}),
    }


HEADERS = {"model.norm.weight": ("BF16", (256,)), **matrix(QUERY), **matrix("lm_head", rate=8, codebook=None)}
for number, bits in enumerate((2.5, 3)):
    HEADERS |= matrix(f"{EXPERTS}.{number}.w1", rate=bits) | matrix(f"{EXPERTS}.{number}.w3", rate=2)
    HEADERS |= matrix(f"{EXPERTS}.{number}.w2", 128, 256, rate=6)


def without(prefix):
    return {name: entry for name, entry in HEADERS.items() if not name.startswith(prefix)}


def test_rates_and_codebooks_come_from_the_headers(tmp_path):
    assert check(write_hollow(tmp_path, CONFIG, HEADERS)) == []
    inventory = read_inventory(tmp_path)
    assert {name: inventory.matrices[name] for name in inventory.dense} == {
        QUERY: (256, 128, 4, "mul1"),
        "lm_head": (256, 128, 8, "3inst"),
    }
    block = inventory.blocks[EXPERTS]
    assert (block.rates, block.hidden, block.width) == ([(2.5, 2, 6), (3, 2, 6)], 256, 128)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (HEADERS | matrix(QUERY, rate=9), f"{QUERY} is K9; the rates are K1, K1.5"),
        (HEADERS | matrix(QUERY, rate=4.5), f"{QUERY} is K4.5"),
        (HEADERS | matrix("lm_head", rate=2.5, codebook=None), "exists only with the mul1 codebook"),
        (HEADERS | matrix(QUERY, inputs=192), "[12, 8, 64], which is not whole blocks of 128"),
        (HEADERS | matrix(QUERY, codebook="mcg"), f"{QUERY} names two codebooks"),
        (HEADERS | {f"{QUERY}.suh": ("F16", (128,))}, "suh has shape [128], expected [256]"),
        (HEADERS | {f"{QUERY}.svh": ("BF16", (128,))}, "svh has dtype BF16, expected F16"),
        (HEADERS | {f"{QUERY}.weight": ("F16", (128, 256))}, "both quantized and unquantized"),
        (HEADERS | {f"{QUERY}.su": ("I16", (16,))}, "holds packed signs"),
        (HEADERS | {"model.o_proj.weight": ("F8_E4M3", (8, 8))}, "model.o_proj.weight is F8_E4M3"),
        (HEADERS | {"model.embed.trellis": ("I16", (9, 41))}, "model.embed is a quantized embedding table"),
        (HEADERS | matrix("model.up_proj.slice.0"), "sliced matrices are not served"),
        (HEADERS | matrix(f"{EXPERTS}.0.fc"), "0.fc is no projection that we know"),
        (HEADERS | matrix(f"{EXPERTS}.1.w2"), "1.w2 is 256 x 128, expected 128 x 256"),
        (HEADERS | matrix(f"{EXPERTS}.99999.w1"), "the layer has 100000 experts"),
        (HEADERS | {f"{EXPERTS}.0.w1.bias": ("F16", (128,))}, ".bias is missing"),
        (without(f"{EXPERTS}.1.w3.mul1"), f"{EXPERTS}: the layer's experts mix the codebooks"),
        (without(f"{EXPERTS}.0.w3"), f"{EXPERTS}.0 has no EXL3 up projection"),
        (without(f"{QUERY}.svh"), f"{QUERY}.svh is missing"),
        ({"model.norm.weight": ("BF16", (256,))}, "nothing in it is EXL3"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, headers, message):
    assert message in check(write_hollow(tmp_path, CONFIG, headers))[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "quant_method 'fp8'"),
        ({"text_config": {"model_type": "mistral4"}}, "mistral4, whose weights exllamav3 rescales"),
    ],
)
def test_a_wrong_config_is_explained(tmp_path, change, message):
    [problem] = check(write_hollow(tmp_path, CONFIG | change, HEADERS))
    assert message in problem


def test_deepseek_v4_keeps_its_own_check(tmp_path):
    config = tiny_config("exl3")
    headers = expected_headers("exl3", config)
    del headers["norm.weight"]
    assert check(write_hollow(tmp_path, config, headers)) == ["norm.weight is missing"]


def test_the_check_needs_neither_torch_nor_vllm():
    code = "import sys, sparkserve_mods.exl3.check; sys.exit('torch' in sys.modules or 'vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_model_without_a_recipe_gets_the_mod(tmp_path, capsys, monkeypatch):
    for name in ("SPARKSERVE_CONFIG", "SPARKSERVE_HOME", "SPARKSERVE_STATE", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    folder = tmp_path / "model"
    folder.mkdir()
    write_hollow(folder, CONFIG | {"dtype": "float16"}, HEADERS)
    assert main(["new", str(folder)]) == 0
    recipe = Recipe.model_validate(yaml.safe_load(capsys.readouterr().out))
    assert (list(recipe.mods), recipe.args["dtype"], has_selftest(recipe)) == (["exl3"], "bfloat16", False)
    status, plan = reported(capsys, "run", folder, "--dry-run")
    assert (status, plan["nodes"][0]["env"]["SPARKSERVE_MODS"]) == (0, "exl3")
    status, sizes = reported(capsys, "fit", folder)
    assert (status, sizes["fits"], errors(sizes)) == (0, True, [])
    write_hollow(folder, CONFIG | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, HEADERS)
    assert errors(reported(capsys, "run", folder, "--dry-run")[1]) == ["needs-remote-code"]
