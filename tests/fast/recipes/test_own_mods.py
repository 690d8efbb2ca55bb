"""A plugin in the user's home."""

import subprocess
import sys

import pytest

from sparkserve.image.fingerprint import project_files
from sparkserve.recipes.mods import known_mods
from tests.support.planning import only, plan

RECIPE = "format: 1\nmodel: {repo: a/b}\nmods: [mine]\n"


@pytest.fixture
def mod(tmp_path, monkeypatch):
    folder = tmp_path / "home/mods/sparkserve_mods/mine"
    folder.mkdir(parents=True)
    version = known_mods()["cpu-engine"].vllm
    (folder / "mod.toml").write_text(
        f'name = "mine"\nsummary = "Mine"\nvllm = "{version}"\nregister = "sparkserve_mods.mine:register"\n'
    )
    (folder / "__init__.py").write_text("def register():\n    print('registered')\n")
    monkeypatch.setenv("SPARKSERVE_CONFIG", str(tmp_path / "home"))
    known_mods.cache_clear()
    yield folder
    known_mods.cache_clear()


def test_it_is_planned_imported_and_put_into_the_image(mod, tmp_path):
    assert plan(tmp_path, RECIPE).accepted().nodes[0].env["SPARKSERVE_MODS"] == "mine"
    assert project_files()["mods/sparkserve_mods/mine/mod.toml"] == mod / "mod.toml"
    program = "import sparkserve_mods.mine as mod; mod.register()"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "registered\n"


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("__init__.py", "():", "(:", "__init__.py, line"),
        ("__init__.py", "def register", "def registre", "does not exist"),
        ("mod.toml", "summary", "sumary", "sumary"),
        ("mod.toml", '"Mine"', "Mine", "line 2"),
        ("mod.toml", '"Mine"', "1", "in quotes"),
        ("mod.toml", '"mine"', '"exl3"', "another mod"),
    ],
)
def test_its_mistakes_are_found_before_a_boot(mod, tmp_path, file, old, new, said):
    (mod / file).write_text((mod / file).read_text().replace(old, new))
    assert said in only(plan(tmp_path, RECIPE), "bad-mod")
