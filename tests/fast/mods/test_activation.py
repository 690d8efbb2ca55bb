import ast
import re
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import pytest

from sparkserve.base.paths import project_root
from sparkserve.image.finish import write_mods_metadata
from sparkserve.recipes.mods import Mod, known_mods
from sparkserve_mods import activation


@pytest.fixture
def calls(monkeypatch):
    """Mods of our own under vLLM 0.35.0, and the list of those whose `register` has run."""
    called = []
    mods = [
        Mod("first", "", "0.35.0", register="first"),
        Mod("second", "", "0.35.0", register="second", platform="some.Platform"),
        Mod("rival", "", "0.35.0", platform="other.Platform"),
        Mod("older", "", "0.34.0", register="older"),
    ]
    monkeypatch.setattr(activation, "known_mods", lambda: {mod.name: mod for mod in mods})
    monkeypatch.setattr(activation, "version", lambda _: "0.35.0+cu132")
    monkeypatch.setattr(activation, "resolve_name", lambda name: lambda: called.append(name))
    return called


def test_nothing_happens_with_no_mod_on(calls, monkeypatch):
    monkeypatch.delenv("SPARKSERVE_MODS", raising=False)
    monkeypatch.setattr(activation, "version", lambda _: "9.0")
    activation.register()
    assert (calls, activation.platform()) == ([], None)


def test_mods_register_once_in_the_order_given(calls, monkeypatch):
    monkeypatch.setenv("SPARKSERVE_MODS", " second , first,second,")
    activation.register()
    assert (calls, activation.platform()) == (["second", "first"], "some.Platform")


@pytest.mark.parametrize("entry_point", [activation.register, activation.platform])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("first,secnod", "Did you mean second?"),
        ("first,zzz", "The mods are: first, second, rival, older."),
        ("first,older", "older fits vLLM 0.34.0 only, and vLLM 0.35.0+cu132 is installed"),
        ("second,rival", "second and rival each replace vLLM's platform"),
    ],
)
def test_a_refusal_exits_before_any_mod_runs(calls, monkeypatch, entry_point, names, message):
    monkeypatch.setenv("SPARKSERVE_MODS", names)
    with pytest.raises(SystemExit) as stop:
        entry_point()
    assert message in str(stop.value)
    assert calls == []


def test_vllm_can_find_both_entry_points(tmp_path):
    write_mods_metadata(tmp_path)
    [mods] = distributions(path=[str(tmp_path)])
    for group, function in (("general", activation.register), ("platform", activation.platform)):
        assert mods.entry_points.select(group=f"vllm.{group}_plugins")["sparkserve"].load() is function


@pytest.mark.parametrize("mod", known_mods().values(), ids=list(known_mods()))
def test_a_manifest_names_code_that_exists(mod):
    references = [name.split(":") for name in (mod.register, mod.checkpoint_check) if name]
    references += [mod.platform.rsplit(".", 1)] if mod.platform else []
    assert references
    for module, attribute in references:
        source = ast.parse(Path(find_spec(module).origin).read_text())
        assert attribute.split(".")[0] in [getattr(node, "name", None) for node in source.body]


def test_the_docs_list_every_mod():
    page = (project_root() / "docs" / "mods.md").read_text().partition("## The mods")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(.+?)` \|", page, re.MULTILINE)) == known_mods().keys()
