"""The mods' manifests (`mod.toml`), readable without importing a mod or vLLM."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from sparkserve.base.findings import refuse
from sparkserve.base.paths import project_root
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
    manifests = sorted((project_root() / "mods" / "sparkserve_mods").glob("*/mod.toml"))
    mods = [Mod(**tomllib.loads(path.read_text(encoding="utf-8"))) for path in manifests]
    return {mod.name: mod for mod in mods}


def has_selftest(recipe: Recipe) -> bool:
    return not recipe.needs_container and any(name in recipe.mods for name in _selftest_mods())


def selftest_mod(name: str, recipe: Recipe) -> str:
    """The mod in whose format the self-test of this recipe writes its checkpoint."""
    if not has_selftest(recipe):
        mods = " or ".join(_selftest_mods())
        message = f"{name} has no self-test: only recipes with the mod {mods}, on our image, have one"
        raise refuse("no-selftest", message, "Start it, then run `sparkserve smoke`.")
    return next(mod for mod in _selftest_mods() if mod in recipe.mods)


def _selftest_mods() -> list[str]:
    return [mod.name for mod in known_mods().values() if mod.selftest]
