"""The rules about imports that import-linter, which holds the package's layers, cannot see."""

import ast
from functools import cache

from sparkserve._moved import MOVED
from tests.support.serving import ROOT

EARLIER = {f"sparkserve.{name}" for name in MOVED}


def imports(source):
    """Each module that the source may be importing: `from a import b` gives `a` and `a.b`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


@cache
def imports_under(folder):
    files = sorted((ROOT / folder).rglob("*.py"))
    assert files
    return [(str(file.relative_to(ROOT)), name) for file in files for name in imports(file.read_text())]


def test_both_forms_of_an_earlier_path_are_seen():
    source = "import sparkserve.plan.paths\ndef later():\n    from sparkserve.plan import findings, planner"
    assert imports(source) & EARLIER == {"sparkserve.plan.paths", "sparkserve.plan.findings"}


def test_our_own_code_uses_no_earlier_module_path():
    folders = ("entrypoint", "mods/sparkserve_mods", "scripts", "benchmarks", "tests")
    assert [found for folder in folders for found in imports_under(folder) if found[1] in EARLIER] == []


def test_no_test_imports_a_benchmark():
    assert [found for found in imports_under("tests") if found[1].partition(".")[0] == "benchmarks"] == []
