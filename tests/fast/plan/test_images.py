"""Which image a recipe runs on, its run.sh mods, and recipes that keep an image's own command."""

import ast
import json
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import pytest

from sparkserve.base.paths import PACKAGE, project_root
from sparkserve.flags.table import TABLE_FILE
from sparkserve.host.layer_wheels import ENTRYPOINT_NEEDS
from sparkserve.host.mounts import model_folder, mounts
from sparkserve.plan.image_choice import Engine, engine_file
from sparkserve.recipes.listing import catalogue_table
from sparkserve.recipes.schema import Image, Recipe
from tests.support.foreign import eugr, flags, run
from tests.support.planning import codes, only, plan

SERVE = "vllm serve org/model"
K2, PRUNED = "deepseek-v4-flash-exl3-k2-community", "deepseek-v4-flash-exl3-216-community"


@pytest.fixture(autouse=True)
def nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_HOME", str(tmp_path / "home"))


def fork(digest=None):
    """Another vLLM: it has one flag more, and lacks --seed."""
    table = json.loads(TABLE_FILE.read_text()) | {"vllm": "0.25.2"}
    table["flags"] = [flag for flag in table["flags"] if flag["name"] != "--seed"] + [
        {"name": "--fork", "arity": 0}
    ]
    return Engine("sha256:1", json.dumps(table), True, False, digest)


def levels(result):
    return {finding.code: finding.level for finding in result.findings}


def make_mod(folder):
    folder.mkdir(parents=True)
    (folder / "run.sh").write_text("true\n")
    return str(folder)


def test_flags_only_warn_until_the_images_table_is_known(tmp_path):
    recipe = eugr(f"{SERVE} --fork --seed 1 --kv-cache-dtype nvfp4_ds_mla", container="vllm-node")
    unknown = plan(tmp_path, recipe)
    assert levels(unknown) == dict.fromkeys(("local-image", "unknown-flag", "fails-on-spark"), "warning")
    assert "vLLM 0.25.2 has no flag --seed" in only(plan(tmp_path, recipe, image=fork()), "unknown-flag")

    (path := engine_file(unknown.launch.recipe)).parent.mkdir(parents=True)
    path.write_text(json.dumps(asdict(fork())))
    assert not plan(tmp_path, recipe).ok
    assert plan(tmp_path, recipe, image="unseen").ok
    path.write_text("{")
    assert plan(tmp_path, recipe).ok


@pytest.mark.parametrize("seen", ["absent", "no-docker"])
def test_our_image_stands_in_for_an_absent_local_tag(tmp_path, seen):
    result = plan(tmp_path, eugr(SERVE, container="vllm-node"), image=seen)
    only(result, "our-image", "warning")
    assert not result.launch.recipe.needs_container
    assert (
        levels(plan(tmp_path, eugr(f"{SERVE} --fork", container="vllm-node"), image=seen))["unknown-flag"]
        == "error"
    )


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ("mods: [mods/patch]", "-t eugr/spark-vllm:latest"),
        ("build_args: [--tf5]", "build-and-copy.sh -t vllm-node --tf5"),
    ],
)
def test_mods_and_build_arguments_belong_to_their_image(tmp_path, more, advice):
    make_mod(tmp_path / "mods/patch")
    recipe = eugr(SERVE, more, container="vllm-node")
    assert advice in only(plan(tmp_path, recipe, image="absent"), "needs-image")
    assert "./run-recipe.sh" in only(plan(tmp_path, recipe, image="no-docker"), "needs-image")
    dropped = run(tmp_path, recipe, "-t", "sparkserve", "--skip-mods", "all")
    assert not dropped.accepted().recipe.needs_container


def test_an_image_that_the_user_names_has_no_stand_in(tmp_path):
    only(plan(tmp_path, e={"RECIPE_IMAGE": "mine"}, recipe=eugr(SERVE), image="absent"), "needs-image")


def test_a_moving_tag_gets_the_digest_to_pin(tmp_path):
    pinned = f"example.invalid/vllm@sha256:{'a' * 64}"
    recipe = eugr(SERVE, container="example.invalid/vllm:latest")
    assert pinned in only(plan(tmp_path, recipe, image=fork(pinned)), "moving-tag", "warning")
    assert plan(tmp_path, eugr(SERVE, container=pinned)).findings == ()


def test_mods_are_found_from_the_recipes_checkout(tmp_path):
    checkout = tmp_path / "theirs"
    first, beside = make_mod(checkout / "mods/first"), make_mod(checkout / "recipes/4x/mods/beside")
    with zipfile.ZipFile(tmp_path / "last.zip", "w") as archive:
        archive.writestr("run.sh", "true")
    (checkout / "recipes/4x/r.yaml").write_text(eugr(SERVE, "mods: [mods/first, beside, exl3]"))
    recipe = (
        run(tmp_path, str(checkout / "recipes/4x/r"), "--apply-mod", tmp_path / "last.zip").accepted().recipe
    )
    assert (recipe.script_mods, recipe.mods) == ([first, beside, str(tmp_path / "last.zip")], ["exl3"])


def test_unusable_mods_are_named(tmp_path):
    (tmp_path / "mods/empty").mkdir(parents=True)
    (tmp_path / "mods/text.zip").write_text("no zip")
    result = plan(tmp_path, eugr(SERVE, f"mods: [mods/empty, mods/text.zip, mods/absent, {'x' * 300}]"))
    assert codes(result) == ["bad-mod", "bad-mod", "missing-mod", "missing-mod"]


def test_a_file_that_a_skipped_mod_would_supply_is_missed(tmp_path):
    recipe = eugr(f"{SERVE} --chat-template unsloth.jinja", "mods: [mods/template]")
    assert codes(run(tmp_path, recipe, "--skip-mods", "template")) == ["missing-file", "mod-skipped"]


def test_the_cpu_engine_joins_only_the_vllm_that_it_fits(tmp_path):
    recipe, cpu = eugr(f"{SERVE} --gpu-memory-utilization 0.9", container="theirs"), {"RECIPE_DEVICE": "cpu"}
    result = plan(tmp_path, recipe, e=cpu)
    assert (result.launch.recipe.mods, "--gpu-memory-utilization" in flags(result)) == (["cpu-engine"], False)
    assert plan(tmp_path, recipe, e=cpu, image=fork()).accepted().recipe.mods == []


def test_paths_of_eugrs_container_keep_their_meaning(tmp_path):
    cached = run(tmp_path, eugr("vllm serve /root/.cache/huggingface/mine")).accepted()
    found = mounts(cached, cached.nodes[0], "/project", Path("/hf"), {}, local=True)
    assert (found[-1]["source"], found[-1]["target"], model_folder(cached)) == (
        "/hf",
        "/root/.cache/huggingface",
        None,
    )
    (mine := tmp_path / "mine").mkdir()
    (mine / "config.json").write_text("{}")
    assert model_folder(run(tmp_path, eugr(f"vllm serve {mine}")).accepted()) == str(mine)
    recipe = eugr("vllm serve /models/mine")
    assert model_folder(run(tmp_path, recipe, "-v", f"{tmp_path}:/models").accepted()) is None


def test_an_own_command_gets_settings_as_variables_and_the_rest_as_flags(tmp_path):
    env = "API_KEY=a-long-key\nPORT=9000\nMAX_MODEL_LEN=1K\nEXTRA_VLLM_ARGS=--seed 1"
    result = plan(tmp_path, K2, env=env)
    node = result.as_json()["nodes"][0]
    assert result.findings == ()
    assert node["argv"][1:] == ["--seed", "1", "--middleware", "sparkserve.container.access.RequireApiKey"]
    assert (
        node["env"].items()
        >= {"VLLM_HOST": "127.0.0.1", "VLLM_PORT": "9000", "MAX_MODEL_LEN": "1024"}.items()
    )
    only(plan(tmp_path, K2, env="EXTRA_VLLM_ARGS=--tool-call-parser hermes"), "extra-args-override")
    only(plan(tmp_path, K2, env="VLLM_HOST=0.0.0.0"), "reserved-env")
    only(plan(tmp_path, K2, env="CLUSTER_NODES=a,b\nTENSOR_PARALLEL_SIZE=2"), "too-many-nodes")


def test_a_fixed_port_is_published_at_the_users_address(tmp_path):
    launch = plan(tmp_path, PRUNED, env="PORT=9000").accepted()
    assert [asdict(port) for port in launch.container.ports] == [
        {"address": "127.0.0.1", "outer": 9000, "inner": 8000}
    ]
    assert (launch.url, launch.listen) == ("http://127.0.0.1:9000", ("0.0.0.0", 8000))


@pytest.mark.parametrize(
    "line", ["API_KEY=a-long-key", "EXTRA_VLLM_ARGS=--seed 1", "MODEL_PATH=/x", "SERVED_MODEL_NAME=a,b"]
)
def test_what_an_image_cannot_honour_is_refused(tmp_path, line):
    assert levels(plan(tmp_path, PRUNED, env=line))["not-honoured"] == "error"


def test_a_misspelt_warmup_is_refused_before_the_download(tmp_path):
    assert "sampling" in only(
        plan(tmp_path, "format: 1\nmodel: {repo: a/b}\nwarmup: [samplng]\n"), "unknown-warmup"
    )


def test_the_layer_has_every_library_that_the_entrypoint_imports():
    imported = set()
    packages = ("base", "engines", "flags", "settings", "recipes", "plan", "weights", "protocol", "container")
    for file in (file for package in packages for file in PACKAGE.glob(f"{package}/**/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
                )
                imported |= {name.partition(".")[0] for name in names}
    libraries = imported - sys.stdlib_module_names - {"sparkserve", "vllm", "sglang", "torch", "flashinfer"}
    libraries.remove("rich")  # for a terminal, which the entrypoint's progress never goes to
    packages = {"yaml": "pyyaml", "dotenv": "python-dotenv"}
    assert {packages.get(name, name.replace("_", "-")) for name in libraries} == set(ENTRYPOINT_NEEDS)


def test_the_catalogue_in_the_docs_is_current():
    assert catalogue_table() in (project_root() / "docs/recipes.md").read_text(), "run scripts/generate.py"


def test_the_example_in_the_docs_plans(tmp_path):
    page = (project_root() / "docs/recipes.md").read_text()
    assert plan(tmp_path, page.partition("```yaml\n")[2].partition("```")[0]).findings == ()
    assert [key for key in (*Recipe.model_fields, *Image.model_fields) if f"`{key}`" not in page] == []


def test_an_older_vllms_form_of_a_value_only_warns(tmp_path):
    def level(value):
        return levels(plan(tmp_path, eugr(f"{SERVE} --limit-mm-per-prompt {value}", container="old")))[
            "bad-json"
        ]

    assert (level("image=4"), level("'{{image: 4}}'")) == ("warning", "error")
