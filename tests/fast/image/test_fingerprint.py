import re
from dataclasses import astuple

import pytest

from sparkserve.image.build import default_base
from sparkserve.image.fingerprint import STEPS, fingerprint, project_files

FILES = project_files()


def changed_parts(tmp_path, name, edit, target="demo"):
    (tmp_path / "edited").write_bytes(edit(FILES[name].read_bytes()))
    before = fingerprint(target, "base", FILES)
    after = fingerprint(target, "base", FILES | {name: tmp_path / "edited"})
    pairs = zip(("engine", "kernels", "project"), astuple(before), astuple(after), strict=True)
    return [part for part, old, new in pairs if old != new]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("entrypoint/sparkserve/__main__.py", ["project"]),
        ("Dockerfile", ["project"]),
        (f"{STEPS}spark_system.sh", ["project"]),
        ("mods/sparkserve_mods/__init__.py", ["kernels"]),
        ("wheels.lock", ["engine", "kernels"]),
        (f"{STEPS}install_wheels.sh", ["engine", "kernels", "project"]),
    ],
)
def test_an_edit_changes_only_what_depends_on_it(tmp_path, name, parts):
    assert changed_parts(tmp_path, name, lambda old: old + b"more\n") == parts


def test_editing_a_recipe_needs_no_new_image():
    assert [name for name in FILES if name.startswith("recipes/")] == []


def test_a_locks_comments_and_line_ends_do_not_count(tmp_path):
    assert changed_parts(tmp_path, "wheels.lock", lambda old: b"# hi\n" + old.replace(b"\n", b"\r\n")) == []


def test_the_apt_snapshot_counts_for_the_spark_alone(tmp_path):
    def edit(old):
        return old.replace(b"APT_SNAPSHOT=2", b"APT_SNAPSHOT=3")

    assert "engine" in changed_parts(tmp_path, "Dockerfile", edit, "spark")
    assert "engine" not in changed_parts(tmp_path, "Dockerfile", edit, "demo")


def test_the_base_counts():
    assert fingerprint("demo", "one", FILES).engine != fingerprint("demo", "two", FILES).engine


@pytest.mark.parametrize("target", ["demo", "spark"])
def test_default_bases_are_pinned_by_digest(target):
    assert re.fullmatch(r"\S+@sha256:[0-9a-f]{64}", default_base(target))
