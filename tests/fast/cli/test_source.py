"""Other people's catalogues, from local git repositories."""

import io
import json
import shutil
import subprocess

import pytest

from sparkserve.cli import source
from sparkserve.cli.main import main
from sparkserve.recipes.catalogue import recipe_name
from sparkserve.recipes.sources import fetch, store
from sparkserve.recipes.sources.scripts import new_scripts
from tests.support.foreign import eugr
from tests.support.planning import codes, command, only, plan
from tests.support.repositories import commit, git

pytestmark = pytest.mark.usefixtures("home")

MANIFEST = """\
registries:
  - {name: official, recipes: official-recipes, mods: official-mods}
  - {name: experimental, subpath: trials, mods_subpath: trial-mods}
"""


def ours(more=""):
    return f"format: 1\nmodel: {{repo: org/model}}\n{more}\n"


def needing(mod):
    return eugr("vllm serve org/model", f"mods: ['{mod}']")


@pytest.fixture
def add(tmp_path):
    def add(name, files):
        head = commit(tmp_path / f"{name}.git", files)
        assert main(["source", "add", name, f"{name}.git"]) == 0
        return head

    return add


def test_a_source_stays_at_its_commit_until_it_is_updated(add, tmp_path, capsys):
    first = add("theirs", {"recipes/a.yaml": ours("args: {seed: 1}"), "recipes/b.yaml": ours()})
    second = commit(
        tmp_path / "theirs.git", {"recipes/a.yaml": ours("args: {seed: 2}"), "recipes/b.yaml": None}
    )
    assert "--seed 1" in command(plan(tmp_path, "@theirs/a"))
    assert main(["source", "update"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"theirs moved from {first} to {second}",
        "  changed  @theirs/a",
        "  removed  @theirs/b",
    ]
    assert "--seed 2" in command(plan(tmp_path, "@theirs/a"))
    assert main(["source", "update", "theirs", "--ref", first]) == main(["source", "update"]) == 0
    assert "--seed 1" in command(plan(tmp_path, "@theirs/a"))
    capsys.readouterr()
    assert main(["source", "list", "--json"]) == 0
    [listed] = json.loads(capsys.readouterr().out)
    assert (listed["commit"], listed["recipes"], listed["url"]) == (first, 2, str(tmp_path / "theirs.git"))
    assert main(["source", "remove", "theirs"]) == 0
    assert "source add theirs GIT_URL" in only(plan(tmp_path, "@theirs/a"), "unknown-source")


def test_a_failed_update_changes_nothing_and_a_dry_run_needs_no_git(add, tmp_path, capsys, monkeypatch):
    add("theirs", {"a.yaml": ours()})
    shutil.rmtree(tmp_path / "theirs.git")
    assert main(["source", "update"]) == 1 and "[source-unavailable]" in capsys.readouterr().err
    monkeypatch.delattr(subprocess, "Popen")
    assert main(["run", "@theirs/a", "--dry-run"]) == 0


def test_a_recipe_of_a_source_has_a_name_and_settings_of_its_own(add, tmp_path):
    add("theirs", {"recipes/demo.yaml": ours(), "recipes/other.yml": ours()})
    assert main(["set", "@theirs/demo", "PORT=8123"]) == 0
    for reference in ("@theirs/demo", "@theirs/demo.yaml", "theirs-demo"):
        assert plan(tmp_path, reference).name == recipe_name(reference) == "theirs-demo"
        assert "--port 8123" in command(plan(tmp_path, reference))
    assert "--port 8000" in command(plan(tmp_path, "demo"))
    assert "Did you mean @theirs/other?" in only(plan(tmp_path, "other"), "unknown-recipe")


def test_two_files_of_one_name_are_told_apart(add, tmp_path):
    add("theirs", {f"recipes/{n}x/a.yaml": ours(f"args: {{seed: {n}}}") for n in (2, 4)})
    assert "@theirs/2x/a or @theirs/4x/a" in only(plan(tmp_path, "@theirs/a"), "unknown-recipe")
    assert "--seed 4" in command(plan(tmp_path, "@theirs/4x/a"))


def test_mods_are_looked_for_in_sparkruns_order(add, tmp_path):
    add("another", {"mods/m/run.sh": "another"})
    add("eugr", {"mods/m/run.sh": "eugr"})
    places = {"official-recipes/qwen/mods/m/run.sh": "beside", "official-mods/m/run.sh": "own"}
    recipes = {
        "official-recipes/qwen/a.yaml": needing("mods/m"),
        "official-recipes/b.yaml": needing("@another/m"),
    }
    add("official", {".sparkrun/registry.yaml": MANIFEST, "trials/c.yaml": ours(), **recipes, **places})
    assert list(store.recipes_of_sources()) == ["@official/b", "@official/a"]

    def found(reference):
        [mod] = plan(tmp_path, reference).accepted().recipe.script_mods
        return tmp_path / mod

    assert (found("@official/b") / "run.sh").read_text() == "another"
    for expected in ("beside", "own", "eugr", "another"):
        assert (found("@official/a") / "run.sh").read_text() == expected
        shutil.rmtree(found("@official/a"))
    assert "source update" in only(plan(tmp_path, "@official/a"), "missing-mod")


def test_a_script_is_new_until_it_has_been_named_and_again_when_it_changes(add, tmp_path):
    head = add("theirs", {"a.yaml": needing("m"), "mods/m/run.sh": "one", "mods/m/patch": "1"})
    result = plan(tmp_path, "@theirs/a")
    assert f"{head}/mods/m/run.sh" in only(result, "new-script", "warning")
    new_scripts(result.launch.recipe.script_mods)[0].mark_named()
    for files, expected in (({"README": "more"}, []), ({"mods/m/patch": "2"}, ["new-script"])):
        commit(tmp_path / "theirs.git", files)
        fetch.update_source("theirs")
        assert codes(plan(tmp_path, "@theirs/a")) == expected


def test_a_terminal_is_offered_eugrs_repository_and_may_decline_its_script(tmp_path, monkeypatch, capsys):
    commit(tmp_path / "eugr.git", {"mods/m/run.sh": "true"})
    monkeypatch.setitem(store.WELL_KNOWN, "eugr", str(tmp_path / "eugr.git"))
    (tmp_path / "a.yaml").write_text(needing("mods/m"))
    assert main(["run", "a.yaml"]) == 1 and "`sparkserve source add eugr`" in capsys.readouterr().err
    assert store.source_names() == []
    monkeypatch.setattr(source, "is_interactive", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nn\n"))
    assert main(["run", "a.yaml"]) == 1 and "nothing was run" in capsys.readouterr().err
    assert codes(plan(tmp_path, "a.yaml")) == ["new-script"]


def test_a_file_may_include_or_extend_a_recipe_of_a_source(add, tmp_path):
    theirs = {"a.yaml": eugr(), "b.yaml": ours("script_mods: [m]"), "m/run.sh": "true"}
    add("theirs", theirs)
    assert "--port 9000" in command(plan(tmp_path, "include: '@theirs/a'\ndefaults: {port: 9000}\n"))
    assert codes(plan(tmp_path, "extends: '@theirs/b'\n")) == ["new-script"]


def test_search_reads_names_models_and_descriptions(add, capsys):
    files = {"a.yaml": ours('description: "A Zebra\\e[2J"'), "zebra.yaml": "runtime: trtllm\nmodel: a/b\n"}
    add("theirs", {**files, "zebra-ci.yaml": "jobs: {}\n"})
    assert main(["search", "zebra"]) == 0
    _, first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("@theirs/a") and "\x1b" not in first and "for trtllm" in second
    assert main(["search", "zebra", "ORG/", "--json"]) == 0
    assert [match["name"] for match in json.loads(capsys.readouterr().out)] == ["@theirs/a"]
    assert main(["search", "okapi"]) == 1


@pytest.mark.parametrize(
    ("words", "files", "code"),
    [
        (["../up", "r"], {}, "bad-source"),
        (["mine"], {}, "bad-source"),
        (["mine", "absent"], {}, "source-unavailable"),
        (["mine", "ext::touch ran"], {}, "source-unavailable"),
        (["mine", "r", "--ref=absent"], {}, "source-unavailable"),
        (["mine", "r"], {".sparkrun/registry.yaml": "registries: [{recipes: ../..}]"}, "bad-source"),
        (["mine", "r"], {".sparkrun/registry.yaml": "text"}, "bad-source"),
        (["mine", "r"], dict.fromkeys("abc", ""), "bad-source"),
    ],
)
def test_a_bad_source_leaves_nothing_behind(home, tmp_path, capsys, monkeypatch, words, files, code):
    monkeypatch.setattr(fetch, "MAX_FILES", 2)
    commit(tmp_path / "r", files)
    assert main(["source", "add", *words]) == 1 and f"[{code}]" in capsys.readouterr().err
    assert {path.name for path in home.glob("sources/*")} <= {".lock"} and not (tmp_path / "ran").exists()


def test_a_link_that_leaves_the_repository_is_dropped(tmp_path):
    commit(tmp_path / "r", {"file": "text"})
    (tmp_path / "r/inside").symlink_to("file")
    (tmp_path / "r/outside").symlink_to(tmp_path)
    commit(tmp_path / "r", {})
    git(tmp_path / "r", "tag", "--annotate", "--message=One", "v1")
    tree = fetch.add_source("mine", "r", "v1").tree
    assert sorted(path.name for path in tree.path.iterdir()) == ["file", "inside"]
    assert tree.commit == git(tmp_path / "r", "rev-parse", "HEAD")
