"""Find recipe files and load them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sparkserve.base.entries import clip, shown
from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, Refusal, error, nearest, refuse
from sparkserve.base.paths import home_folder, is_installed, project_root, shipped, working_folder
from sparkserve.base.yamlfile import Document, KeyPath, load_yaml
from sparkserve.flags.table import FlagTable, locked_table
from sparkserve.recipes import extends
from sparkserve.recipes.as_typed import as_typed
from sparkserve.recipes.foreign.keys import is_foreign, with_includes
from sparkserve.recipes.foreign.translate import UserChoices, translate
from sparkserve.recipes.model_names import named_model
from sparkserve.recipes.schema import Evidence, Image, Recipe, Setting, Weights, Wheel
from sparkserve.recipes.sources.layout import SUFFIXES as _SUFFIXES
from sparkserve.recipes.sources.store import find_in_source, recipes_of_sources, split_reference, tree_holding

STARTER = "qwen3-4b"
_PARTS: dict[str | int, Any] = {
    "model": Weights,
    "drafter": Weights,
    "settings": Setting,
    "evidence": Evidence,
    "image": Image,
    "wheels": Wheel,
}


@dataclass(frozen=True)
class LoadedRecipe:
    name: str
    recipe: Recipe
    document: Document
    findings: tuple[Finding, ...] = ()
    path: Path | None = None
    foreign: Document | None = None
    """The eugr or sparkrun file that `recipe` was made from."""
    mods_beside: Path | None = None
    """The extended recipe's file, where that one names the run.sh mods."""

    def changed(self, **keys: Any) -> "LoadedRecipe":
        return replace(self, recipe=self.recipe.model_copy(update=keys))


def catalogue(folder: Path | None = None) -> dict[str, Path]:
    """The recipes of `folder/recipes`, over those of the user's home, over those that sparkserve ships."""
    found: dict[str, Path] = {}
    for place in reversed(_places(folder) if folder else [project_root() / "recipes"]):
        found |= {path.stem: path for path in place.glob("*") if path.suffix in _SUFFIXES}
    return dict(sorted(found.items()))


def _places(folder: Path) -> list[Path]:
    """The folders of recipes, strongest first."""
    return [root / "recipes" for root in dict.fromkeys((folder, home_folder(folder), project_root()))]


def recipe_name(reference: str) -> str:
    """The name that a recipe's container, state folder and logs go by."""
    path = Path(reference)
    stem = path.stem if path.suffix in _SUFFIXES else path.name
    if model := named_model(reference):
        stem = model.name
    elif scoped := split_reference(reference):
        stem = f"{scoped[0]}-{stem}"
    elif tree := tree_holding(path):
        stem = f"{tree.name}-{stem}"
    return re.sub(r"[^\w.-]+", "-", stem, flags=re.ASCII).strip(".-")[:100] or "recipe"


def find_recipe(reference: str, folder: Path) -> Path:
    """Find a recipe's file. `reference` is a path, `@SOURCE/NAME`, or a name in `folder`'s catalogue."""
    known = catalogue(folder)
    if reference in known:
        return known[reference]
    for path in _files_named(reference, (Path(), folder, *_places(folder), Path("recipes"))):
        return path
    if scoped := split_reference(reference):
        return find_in_source(*scoped, folder)
    theirs = recipes_of_sources(folder)
    started_as = [path for name, path in theirs.items() if recipe_name(name) == reference]
    if len(started_as) == 1:  # the name that `status` shows
        return started_as[0]
    guesses = [name for name in known if name.startswith(f"{reference}-")]
    guesses += [name for name, path in theirs.items() if path.stem == reference or path in started_as]
    guess = ", ".join(guesses) or nearest(reference, known)
    raise refuse(
        "unknown-recipe",
        f"there is no recipe or file named {clip(reference)!r}",
        (f"Did you mean {guess}? " if guess else "")
        + "`sparkserve list` shows the catalogue. For any other model, write ORG/NAME.",
    )


def _files_named(reference: str, bases: Iterable[Path]) -> Iterator[Path]:
    paths = (base / f"{reference}{suffix}" for base in bases for suffix in ("", *_SUFFIXES))
    return (path for path in paths if os.path.exists(path) and not path.is_dir())


def load_recipe(path: Path, folder: Path | None = None) -> LoadedRecipe:
    """Read a recipe of any format. What it `extends` is looked for in the catalogue of `folder`."""
    document = _read(path)
    if isinstance(document.data, dict) and is_foreign(document.data):
        whole = with_includes(as_typed(document), path, folder=folder)
        return read_foreign(whole, path, locked_table(), UserChoices())
    document, mods_beside = _with_base(document, [path], folder or working_folder())
    loaded = parse_recipe(as_typed(document), recipe_name(str(path)))
    return replace(loaded, path=path, mods_beside=mods_beside)


def _read(path: Path) -> Document:
    if tree := tree_holding(path):
        label = f"@{tree.name}/{path.name}"
    elif path.parent.name == "recipes" and (not is_installed() or path.absolute().parents[1] == Path.cwd()):
        label = f"recipes/{path.name}"
    else:
        label = str(path)
    return load_yaml(read_text(path), label)


def _with_base(document: Document, chain: list[Path], folder: Path) -> tuple[Document, Path | None]:
    """The last file of `chain` over all that it extends, and the one of those that names the run.sh mods."""
    if not isinstance(document.data, dict) or extends.KEY not in document.data:
        return document, None
    path, where = _find_base(document, chain, folder), document.where(extends.KEY)
    base = _read(path)
    if not isinstance(base.data, dict) or is_foreign(base.data):
        fix = "For an eugr or sparkrun file, extend what `sparkserve convert` makes of it."
        raise refuse("bad-extends", f"{base.label} is not a recipe in our format ({where})", fix)
    if base.duplicates:
        raise Refusal(*_duplicates(base))
    names_mods = base.data.get("script_mods")
    base, further = _with_base(base, [*chain, path], folder)
    beside = None if document.data.get("script_mods") else path if names_mods else further
    return extends.laid_over(base, document), beside


def _find_base(document: Document, chain: list[Path], folder: Path) -> Path:
    """Look beside the file, then in the catalogue. A recipe can extend the one whose name it has taken."""
    name, where = document.data[extends.KEY], document.where(extends.KEY)
    if not isinstance(name, str) or not name.strip() or len(chain) > extends.MAX_LEVELS:
        fix = f"Name one recipe. A chain may have {extends.MAX_LEVELS} levels."
        raise refuse("bad-extends", f"cannot extend {clip(repr(name), 80)} ({where})", fix)
    name, tree = name.strip(), tree_holding(chain[-1])
    try:
        found = list(_files_named(name, (chain[-1].parent, *(tree.layout.recipes if tree else ()))))
        found += _files_named(name, _places(folder))
        found = found or [find_recipe(name, folder)]
    except Refusal as refusal:
        [finding] = refusal.findings
        raise Refusal(replace(finding, message=f"{finding.message} ({where})")) from None
    for path in found:
        if not any(map(path.samefile, chain)):
            return path
    raise refuse("bad-extends", f"extending {name} leads in a circle ({where})", "Name another recipe.")


def read_foreign(source: Document, path: Path, table: FlagTable, situation: UserChoices) -> LoadedRecipe:
    document, findings = translate(source, table, situation)
    try:
        loaded = parse_recipe(document, recipe_name(str(path)))
    except Refusal as refusal:
        raise Refusal(*findings, *refusal.findings) from None
    return replace(loaded, findings=tuple(findings), path=path, foreign=source)


def parse_recipe(document: Document, name: str) -> LoadedRecipe:
    if not isinstance(document.data, dict):
        raise refuse(
            "bad-recipe",
            f"{document.label} is not a mapping of keys to values",
            f"Start from {shipped('recipes/demo.yaml')}. `sparkserve convert` reads a pasted command.",
        )
    findings = _duplicates(document)
    # A key left without a value, such as `mods:`, reads as absent.
    data = {
        key: value
        for key, value in document.data.items()
        if value is not None or key not in Recipe.model_fields
    }
    if data.get("format") == "1":
        data["format"] = 1
    try:
        recipe = Recipe.model_validate(data)
    except ValidationError as invalid:
        raise Refusal(*findings, *_explain(invalid.errors(), document)) from None
    return LoadedRecipe(name, recipe, document, tuple(findings))


def _duplicates(document: Document) -> list[Finding]:
    return [
        error(
            "duplicate-key",
            f"{_dotted(twice.path)} is given twice "
            f"({document.label}, lines {twice.first_line} and {twice.line})",
            "Delete one of the two.",
        )
        for twice in document.duplicates
    ]


def _dotted(path: KeyPath) -> str:
    return clip(".".join(map(str, path)))


def _explain(problems: Iterable[Any], document: Document) -> Iterator[Finding]:
    """One finding a key. Pydantic reports a union once for each of its members."""
    by_key: dict[KeyPath, Any] = {}
    for problem in problems:
        location = problem["loc"]
        if location[0] == "settings" and location[2:3] not in ((), ("[key]",)):
            if isinstance(document.data["settings"].get(location[1]), dict) != (location[2] == "Setting"):
                continue
            location = location[:2] + location[3:4]
        by_key.setdefault(location[:2] if location[0] in ("args", "env") else location, problem)
    for path, problem in by_key.items():
        key, where = _dotted(path), document.where(*path)
        if problem["type"] == "extra_forbidden":
            allowed = (
                [*_PARTS[path[0]].model_fields] if len(path) > 1 else [*Recipe.model_fields, extends.KEY]
            )
            guess = nearest(str(path[-1]), allowed)
            fix = (
                f"Did you mean {guess}?" if guess else f"Remove it. The keys here are: {', '.join(allowed)}."
            )
            yield error("unknown-key", f"{key} is not a recipe key ({where})", fix)
        elif problem["type"] == "missing":
            line = "format: 1" if path == ("format",) else f"{path[-1]}: ..."
            yield error("missing-key", f"{key} is missing ({where})", f"Add the line `{line}`.")
        elif path[0] in ("env", "settings") and problem["input"] is None:
            yield error("empty-env", f"{path[1]} is empty ({where})", "Give it a value, or delete the line.")
        else:
            found = "" if path[0] == "env" else f" is {clip(shown('', repr(problem['input'])), 80)}"
            fix = f"{shipped('docs/recipes.md')} describes each key. "
            fix += "Put text that looks like a number in quotes."
            yield error("bad-recipe", f"{key}{found} ({where}): {problem['msg']}", fix)
