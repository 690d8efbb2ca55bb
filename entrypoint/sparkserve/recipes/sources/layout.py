"""Where a repository keeps its recipes and its run.sh mods."""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sparkserve.base.files import read_text
from sparkserve.base.findings import refuse
from sparkserve.base.yamlfile import load_yaml

SUFFIXES = (".yaml", ".yml")
MANIFEST = ".sparkrun/registry.yaml"


@dataclass(frozen=True)
class Layout:
    recipes: tuple[Path, ...]
    mods: tuple[Path, ...]

    def recipe_files(self) -> dict[str, Path]:
        """By path under its folder of recipes, without the suffix. Of two, the earlier folder's counts."""
        found: dict[str, Path] = {}
        for top in self.recipes:
            for root, folders, names in os.walk(top):
                folders[:] = sorted(name for name in folders if name != "mods" and not name.startswith("."))
                for path in (Path(root, name) for name in sorted(names) if not name.startswith(".")):
                    if path.suffix in SUFFIXES and str(name := path.relative_to(top)).isprintable():
                        found.setdefault(str(name.with_suffix("")), path)
        return found


def layout_of(tree: Path, name: str | None = None) -> Layout:
    """Follow sparkrun's manifest, or else take `recipes/` and `mods/`.

    A manifest may list several catalogues. If one of them is called `name`, its recipes alone are taken.
    """
    if not os.path.isfile(tree / MANIFEST):
        return Layout((tree / "recipes" if os.path.isdir(tree / "recipes") else tree,), (tree / "mods",))
    document = load_yaml(read_text(tree / MANIFEST), str(tree / MANIFEST))
    listed = document.data.get("registries") if isinstance(document.data, dict) else None
    fix = "Ask the repository's owner to correct it."
    if not (isinstance(listed, list) and listed and all(isinstance(each, dict) for each in listed)):
        raise refuse("bad-source", f"{MANIFEST} has no list of `registries` ({document.where()})", fix)

    def folder(written: object) -> Path:
        if not isinstance(written, str) or {"/", ".."} & set(PurePosixPath(written).parts) or "\0" in written:
            raise refuse("bad-source", f"{document.label} names a folder outside its repository", fix)
        return tree / written

    named = [each for each in listed if each.get("name") == name] or listed
    recipes = (folder(each.get("subpath") or each.get("recipes") or "recipes") for each in named)
    mods = (folder(each.get("mods_subpath") or each.get("mods") or "mods") for each in (*named, *listed))
    return Layout(tuple(dict.fromkeys(recipes)), tuple(dict.fromkeys((*mods, tree / "mods"))))
