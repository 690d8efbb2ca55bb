"""A program written against the first release keeps working."""

import json
import subprocess
import sys
from importlib import import_module

import pytest

from sparkserve._moved import MOVED
from tests.support import public_names, source_names
from tests.support.serving import ROOT


def test_every_released_name_resolves_and_takes_the_same_calls():
    assert list(public_names.breaks("sparkserve")) == []


def test_every_released_name_of_the_mods_is_there_and_takes_the_same_calls():
    released = json.loads((public_names.RELEASED / "sparkserve_mods.json").read_text())
    assert list(source_names.breaks(released, ROOT / "mods/sparkserve_mods")) == []


def test_reading_the_source_finds_breaks_and_follows_a_move(tmp_path):
    package = tmp_path / "mod"
    package.mkdir()
    (package / "lost.py").touch()
    (package / "a.py").write_text(
        "def moved(x): ...\ndef gone(): ...\ndef stricter(x=1): ...\n"
        "@dataclass\nclass Old:\n    x: int\n    def run(self, y): ...\n"
    )
    released = source_names.describe(package)
    (package / "lost.py").unlink()
    (package / "b.py").write_text("def moved(x, *, y=1): ...\n")
    (package / "a.py").write_text(
        "from mod.b import moved\ndef stricter(x): ...\n"
        "@dataclass\nclass New:\n    x: int\n    def run(self, z): ...\nOld = New\n"
    )
    assert list(source_names.breaks(released, package)) == [
        "mod.a.gone is gone",
        "mod.a.stricter took ['x='], and now takes ['x']",
        "mod.a.Old.run took ['self', 'y'], and now takes ['self', 'z']",
        "mod.lost is gone",
    ]


@pytest.mark.parametrize(
    ("new", "works"),
    [
        (["a", "b=", "c="], True),
        (["a=", "b="], True),
        (["a", "b=", "*", "c="], True),
        (["a", "b"], False),
        (["b=", "a="], False),
        (["a", "*", "b="], False),
        (["a", "b=", "*", "c"], False),
        (["x", "b="], False),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(new, works):
    assert public_names.takes_every_call(["a", "b="], new) == works


def test_an_earlier_module_name_gives_the_same_object():
    for earlier, present in MOVED.items():
        module = import_module(f"sparkserve.{earlier}")
        assert module is import_module(f"sparkserve.{present}")
        assert module.__name__ == module.__spec__.name == f"sparkserve.{present}"


def test_an_earlier_module_name_runs_and_imports_in_a_new_process(tmp_path):
    command = [sys.executable, "-m", "sparkserve.container.supervisor.state", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, f"no supervisor has written to {tmp_path}\n")

    imports = "from sparkserve.plan.foreign import convert; from sparkserve.container.weights import progress"
    subprocess.run([sys.executable, "-c", imports], check=True)
