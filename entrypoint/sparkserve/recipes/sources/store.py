"""The sources on this machine. Reading them needs neither git nor the network.

`sources/NAME/` in the home holds `source.json`, and the files of a commit in a folder of that name.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.entries import clip
from sparkserve.base.files import read_text
from sparkserve.base.findings import nearest, refuse
from sparkserve.base.paths import home_folder
from sparkserve.recipes.sources.layout import SUFFIXES, Layout, layout_of

NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")
COMMIT = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
RECORD = "source.json"
EUGR = "eugr"
"""The source in which sparkrun looks for a mod that it finds nowhere else."""
WELL_KNOWN = {
    EUGR: "https://github.com/eugr/spark-vllm-docker",
    "official": "https://github.com/spark-arena/recipe-registry",
    "experimental": "https://github.com/spark-arena/recipe-registry",
    "community": "https://github.com/spark-arena/community-recipe-registry",
}
"""By sparkrun's names for them."""


@dataclass(frozen=True)
class Tree:
    """One commit's files."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.parent.name

    @property
    def commit(self) -> str:
        return self.path.name

    @property
    def layout(self) -> Layout:
        return layout_of(self.path, self.name)

    def __str__(self) -> str:
        return f"the source {self.name} at {self.commit[:12]}"

    def recipes(self) -> dict[str, Path]:
        """By the shortest name that tells each from the others."""
        files = self.layout.recipe_files()
        stems = [path.stem for path in files.values()]
        return {path.stem if stems.count(path.stem) == 1 else name: path for name, path in files.items()}


@dataclass(frozen=True)
class Source:
    url: str
    ref: str | None
    """The branch, tag or commit that `update` follows. None for the repository's default branch."""
    tree: Tree

    @property
    def name(self) -> str:
        return self.tree.name

    def as_record(self) -> str:
        return json.dumps({"url": self.url, "ref": self.ref, "commit": self.tree.commit}, indent=2) + "\n"


def sources_folder(folder: Path | None = None) -> Path:
    return home_folder(folder).absolute() / "sources"


def source_names(folder: Path | None = None) -> list[str]:
    """In the order in which mods are looked for: eugr's first."""
    names = [path.parent.name for path in sources_folder(folder).glob(f"*/{RECORD}")]
    return sorted(filter(NAME.fullmatch, names), key=lambda name: (name != EUGR, name))


def how_to_add(name: str) -> str:
    return f"`sparkserve source add {name}{'' if name in WELL_KNOWN else ' GIT_URL'}`"


def source_folder(name: str, folder: Path | None = None) -> Path:
    if name not in (names := source_names(folder)):
        guess = nearest(name, names)
        fix = f"Did you mean {guess}?" if guess else f"Add it with {how_to_add(clip(name, 40))}."
        raise refuse("unknown-source", f"there is no source named {clip(name, 40)!r}", fix)
    return sources_folder(folder) / name


def read_source(name: str, folder: Path | None = None) -> Source:
    path = source_folder(name, folder) / RECORD
    try:
        record = json.loads(read_text(path))
    except (ValueError, RecursionError):
        record = None
    match record:
        case {"url": str(url), "ref": str() | None as ref, "commit": str(commit)} if COMMIT.fullmatch(commit):
            return Source(url, ref, Tree(path.parent / commit))
    raise refuse(
        "bad-source", f"{path} is damaged", f"Run `sparkserve source remove {name}`, and add it again."
    )


def tree_of(name: str, folder: Path | None = None) -> Tree:
    """The files of the commit at which this source is held."""
    tree = read_source(name, folder).tree
    if not tree.path.is_dir():
        fix = f"Run `sparkserve source update {name} --ref {tree.commit}`."
        raise refuse("bad-source", f"the files of {tree} are gone", fix)
    return tree


def tree_holding(path: Path) -> Tree | None:
    """The source that this path lies in, if any."""
    for parent in Path(os.path.abspath(path)).parents:
        if COMMIT.fullmatch(parent.name) and os.path.isfile(parent.parent / RECORD):
            return Tree(parent)
    return None


def split_reference(reference: str) -> tuple[str, str] | None:
    """The two parts of `@SOURCE/NAME`."""
    found = re.fullmatch(r"@([^/]+)/(.+)", reference)
    return (found[1], found[2]) if found else None


def find_in_source(source: str, recipe: str, folder: Path | None = None) -> Path:
    tree = tree_of(source, folder)
    wanted = os.path.splitext(recipe)[0] if recipe.endswith(SUFFIXES) else recipe
    files = tree.layout.recipe_files()
    matching = [wanted] if wanted in files else [name for name in files if name.endswith(f"/{wanted}")]
    if len(matching) == 1:
        return files[matching[0]]
    guesses = " or ".join(
        f"@{source}/{name}" for name in matching or filter(None, [nearest(wanted, tree.recipes())])
    )
    raise refuse(
        "unknown-recipe",
        f"{tree} has {'several recipes' if matching else 'no recipe'} named {clip(wanted)!r}",
        f"Did you mean {guesses}?" if guesses else f"`sparkserve search @{source}` lists its recipes.",
    )


def recipes_of_sources(folder: Path | None = None) -> dict[str, Path]:
    """Every source's recipes, by `@SOURCE/NAME`."""
    return {
        f"@{source}/{name}": path
        for source in source_names(folder)
        for name, path in tree_of(source, folder).recipes().items()
    }
