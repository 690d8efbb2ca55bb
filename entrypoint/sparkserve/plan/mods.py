"""The mods' manifests (`mod.toml`), readable without importing a mod or vLLM."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from sparkserve.plan.paths import project_root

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


@cache
def known_mods() -> Mapping[str, Mod]:
    manifests = sorted((project_root() / "mods" / "sparkserve_mods").glob("*/mod.toml"))
    mods = [Mod(**tomllib.loads(path.read_text(encoding="utf-8"))) for path in manifests]
    return {mod.name: mod for mod in mods}
