"""One thing that takes disk space."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Kind = Literal["weights", "compile cache", "layer", "image", "venv", "wheels", "files"]


@dataclass(frozen=True)
class Item:
    kind: Kind
    name: str
    size: int
    """In bytes, less what it shares with an item that it is built on."""
    changed_at: float
    remove: Callable[[], None] = field(repr=False, compare=False)
    recipes: frozenset[str] = frozenset()
    """Those that need it to start, or to go back to their previous launch."""
    spared: str | None = None
    """Why no command removes it."""
    recent: bool = False
    """It has no recipe yet, but was fetched so lately that one is probably coming."""


def needs_of(owners: Iterable[Item]) -> tuple[frozenset[str], str | None]:
    """Return the recipes and the reason to be spared of something that these items cannot do without."""
    items = list(owners)
    recipes = frozenset(recipe for item in items for recipe in item.recipes)
    return recipes, next((f"{item.name} needs it" for item in items if item.spared), None)


def folder_size(folder: Path) -> int:
    """Count the bytes under a folder, following no link."""
    return sum(
        os.lstat(os.path.join(root, name)).st_size for root, _, names in os.walk(folder) for name in names
    )
