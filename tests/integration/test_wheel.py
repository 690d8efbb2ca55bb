"""A wheel, away from the checkout. The slow tier serves the demo from one."""

import ast
import json
import re
import sys
import zipfile
from pathlib import Path

import pytest

from sparkserve.image.fingerprint import project_files
from tests.support.checkout import build_wheel, copy_checkout
from tests.support.serving import Cli

OF_A_CHECKOUT = re.compile(r"docs/[\w.-]+\.md|recipes/[\w.-]+\.yaml|run-recipe\.sh|scripts/[\w-]+\.sh")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(build_wheel(copy_checkout(folder / "checkout"), folder)) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_it_carries_all_that_the_image_is_built_from(site, tmp_path):
    program = (
        "import json; from sparkserve.image.fingerprint import project_files;"
        "print(json.dumps({name: str(path) for name, path in project_files().items()}))"
    )
    files = json.loads(Cli(tmp_path, (sys.executable, "-c"), PYTHONPATH=site).run(program).stdout)
    assert files.keys() == project_files().keys()
    checkout = site.parent / "checkout"
    for name, path in files.items():
        assert path.startswith(str(site)) and Path(path).read_bytes() == (checkout / name).read_bytes()
    assert (site / "sparkserve/_project/compose.yaml").is_file()


def test_it_plans_from_the_env_file_and_recipes_of_the_current_folder(site, tmp_path):
    cli = Cli(tmp_path, PYTHONPATH=site)
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text("format: 1\ndescription: Mine\nmodel: {repo: org/model}\n")
    cli.env_file.write_text("RECIPE=mine\nPORT=8123\n")

    assert {"demo", "deepseek-v4-flash-exl3-k2", "mine"} <= {recipe["name"] for recipe in cli.json("list")}
    (node,) = cli.json("run", "--dry-run")["nodes"]
    assert node["argv"][2] == "org/model" and "8123" in node["argv"]


def test_it_has_a_home_that_serves_in_every_folder(site, tmp_path):
    home, elsewhere = tmp_path / "xdg/sparkserve", tmp_path / "elsewhere"
    (home / "recipes").mkdir(parents=True)
    (home / "recipes/mine.yaml").write_text("extends: qwen3-4b\nscript_mods: [patch]\n")
    (home / "mods/patch").mkdir(parents=True)
    (home / "mods/patch/run.sh").touch()
    (home / ".env").write_text("RECIPE=mine\nPORT=8123\nMAX_NUM_SEQS=2\n")
    elsewhere.mkdir()
    cli = Cli(elsewhere, PYTHONPATH=site, XDG_CONFIG_HOME=home.parent)
    del cli.env["SPARKSERVE_CONFIG"]
    cli.env_file.unlink()

    cli.run("set", "mine", "MAX_NUM_SEQS=3")
    shown = {row["name"]: (row["value"], row["source"]) for row in cli.json("show")["settings"]}
    assert shown["PORT"] == ("8123", f"{home}/.env, line 2")
    assert shown["MAX_NUM_SEQS"] == ("3", f"{home}/settings/mine.env, line 1")
    assert Path(shown["MAX_MODEL_LEN"][1].partition(", line")[0]).is_file()
    assert list(elsewhere.iterdir()) == []


def test_its_messages_name_only_what_it_has(site):
    """A message names a file of ours through `shipped`, and the launcher through `run_command`."""
    files, bare = set(), []
    for path in (site / "sparkserve").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        named = [
            node.args[0] for node in nodes if getattr(getattr(node, "func", None), "id", "") == "shipped"
        ]
        files |= {node.value for node in named if isinstance(node, ast.Constant)}
        exempt = {*named, *(node.value for node in nodes if isinstance(node, ast.Expr))}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in exempt]
        bare += [(path.name, text) for text in texts if " " in text and OF_A_CHECKOUT.search(text)]
    assert bare == []
    assert "docs/recipes.md" in files
    assert [name for name in files if not (site / "sparkserve/_project" / name).is_file()] == []
