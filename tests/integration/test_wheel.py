"""A wheel, away from the checkout. The slow tier serves the demo from one."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from sparkserve.image.fingerprint import project_files
from tests.support.checkout import build_wheel, copy_checkout
from tests.support.serving import Cli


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
