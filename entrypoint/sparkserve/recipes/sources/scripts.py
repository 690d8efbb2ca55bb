"""Name a source's script before it first runs, and again whenever its mod has changed."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.files import sha256_of
from sparkserve.base.findings import Finding, warning
from sparkserve.recipes.mod_files import SCRIPT, files_of, mod_name
from sparkserve.recipes.sources.store import Tree, tree_holding


@dataclass(frozen=True)
class NewScript:
    mod: Path
    tree: Tree
    marker: Path
    """Exists once a start has named the mod with these contents."""

    @property
    def finding(self) -> Finding:
        script = self.mod / SCRIPT if self.mod.is_dir() else self.mod
        message = (
            f"the mod {mod_name(str(self.mod))}, from {self.tree}, has not run here before. "
            "It runs as root in an image build, with the network"
        )
        return warning("new-script", message, f"Read it first: {script}")

    def mark_named(self) -> None:
        self.marker.parent.mkdir(exist_ok=True)
        self.marker.touch()


def new_scripts(mods: Iterable[str]) -> list[NewScript]:
    """Those of these located mods that come from a source, and that no start has named as they are now."""
    found = []
    for mod in map(Path, mods):
        if mod.is_absolute() and (tree := tree_holding(mod)) and os.path.exists(mod):
            found.append(NewScript(mod, tree, tree.path.with_name("named") / _digest(mod)))
    return [script for script in found if not script.marker.exists()]


def _digest(mod: Path) -> str:
    files = files_of(mod) if mod.is_dir() else [mod]
    contents = [(str(file.relative_to(mod.parent)), file.is_file() and sha256_of(file)) for file in files]
    return hashlib.sha256(ascii(contents).encode()).hexdigest()
