"""The mods' manifests (`mod.toml`), readable without importing a mod or vLLM."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from symtable import symtable

from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, error, refuse
from sparkserve.base.paths import plugin_folders, shipped
from sparkserve.recipes.schema import Recipe

CPU_MOD = "cpu-engine"


@dataclass(frozen=True)
class Mod:
    name: str
    summary: str
    vllm: str
    """The one vLLM version that the mod fits."""
    register: str | None = None
    """`module:function`, called in every vLLM process."""
    platform: str | None = None
    """Dotted name of a vLLM platform class."""
    checkpoint_check: str | None = None
    """`module:function` from a checkpoint folder to a list of problems. Imports the standard library only."""
    provides: Mapping[str, list[str]] = field(default_factory=dict)
    """Values that the mod adds to vLLM's flags, by flag name without the leading dashes."""
    env: list[str] = field(default_factory=list)
    """Variables that the mod reads."""
    selftest: bool = False
    """Whether `sparkserve selftest` can write a random checkpoint in this mod's format."""


@cache
def known_mods() -> Mapping[str, Mod]:
    mods: dict[str, Mod] = {}
    ours, *_ = folders = plugin_folders()
    for path in (path for folder in folders for path in sorted(folder.glob("*/mod.toml"))):
        mod = _read_manifest(path)
        if mod.name in mods or (path.parents[1] != ours and (ours / path.parent.name).exists()):
            message = f"{path.parent} has the name or the folder's name of another mod"
            raise refuse("bad-mod", message, "Give it names of its own.")
        mods[mod.name] = mod
    return mods


def _read_manifest(path: Path) -> Mod:
    try:
        mod = Mod(**tomllib.loads(read_text(path)))
        texts = (
            mod.name,
            mod.summary,
            mod.vllm,
            mod.register or "",
            mod.platform or "",
            mod.checkpoint_check or "",
        )
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a name or a version is not in quotes")
        if not isinstance(mod.provides, dict) or not all(
            isinstance(each, list) for each in (mod.env, *mod.provides.values())
        ):
            raise TypeError("`env` and each entry of `provides` must be lists")
    except (tomllib.TOMLDecodeError, TypeError, RecursionError) as problem:
        reason = str(problem).removeprefix("Mod.__init__() ")
        fix = f"{shipped('docs/mods.md')} lists its keys."
        raise refuse("bad-mod", f"{path} is not a mod's manifest: {reason}", fix) from None
    return mod


def check_register(mod: Mod) -> Iterator[Finding]:
    """Refuse a `register` that vLLM could not call. The mod's code is parsed, and never run."""
    module, _, function = (mod.register or "").partition(":")
    package, *parts = module.split(".")
    if package != "sparkserve_mods" or not parts:
        return
    stems = [folder.joinpath(*parts) for folder in plugin_folders()]
    files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]
    try:
        names = symtable(read_text(files[0]), str(files[0]), "exec").get_identifiers() if files else ()
    except SyntaxError as problem:
        message = f"the mod {mod.name} is not valid Python: {problem.msg} ({files[0]}, line {problem.lineno})"
        yield error("bad-mod", message, "Correct that line.")
        return
    if function.partition(".")[0] not in names:
        message = f"the mod {mod.name} registers {mod.register}, which does not exist"
        yield error("bad-mod", message, "Write `register` in its mod.toml as MODULE:FUNCTION.")


def has_selftest(recipe: Recipe) -> bool:
    """Whether the self-test, which writes a DeepSeek V4, says anything about this recipe."""
    if not (recipe.model.architecture or "DeepseekV4").startswith("DeepseekV4"):
        return False
    return not recipe.needs_container and any(name in recipe.mods for name in _selftest_mods())


def selftest_mod(name: str, recipe: Recipe) -> str:
    """The mod in whose format the self-test of this recipe writes its checkpoint."""
    if not has_selftest(recipe):
        mods = " or ".join(_selftest_mods())
        message = f"{name} has no self-test: only DeepSeek V4 with the mod {mods}, on our image, has one"
        raise refuse("no-selftest", message, "Start it, then run `sparkserve smoke`.")
    return next(mod for mod in _selftest_mods() if mod in recipe.mods)


def _selftest_mods() -> list[str]:
    return [mod.name for mod in known_mods().values() if mod.selftest]
