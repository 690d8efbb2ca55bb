"""Make plans from text, as a user's files would."""

from dataclasses import replace

from sparkserve.base.entries import Entry
from sparkserve.plan.planner import make_plan
from sparkserve.plan.request import read_request

ARCH = {"CUTE_DSL_ARCH": "sm_121a"}


def plan(folder, recipe="qwen3-4b", *, env=None, inherited=ARCH, e=None, after=(), **changes):
    """`recipe` is a name or a file's text, `env` the text of `.env`, and `e` the `-e` options."""
    if env is not None:
        (folder / ".env").write_bytes(env if isinstance(env, bytes) else env.encode())
    if recipe is not None and "\n" in recipe:
        (folder / "mine.yaml").write_bytes(recipe.encode())
        recipe = str(folder / "mine.yaml")
    overrides = [Entry(name, value, "-e") for name, value in (e or {}).items()]
    request = read_request(recipe, inherited, folder=folder, overrides=overrides, passthrough=after)
    return make_plan(replace(request, **changes))


def codes(result):
    return sorted(finding.code for finding in result.findings)


def only(result, code, level="error"):
    """The text of the plan's one finding."""
    assert [(finding.level, finding.code) for finding in result.findings] == [(level, code)], result.findings
    return str(result.findings[0])


def command(result, rank=0):
    return " ".join(result.launch.nodes[rank].argv)
