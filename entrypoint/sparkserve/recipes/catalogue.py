"""Find recipe files and load them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sparkserve.base.entries import clip
from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, Refusal, error, nearest, refuse
from sparkserve.base.paths import home_folder, project_root
from sparkserve.base.yamlfile import Document, KeyPath, load_yaml
from sparkserve.flags.table import FlagTable, locked_table
from sparkserve.recipes.as_typed import as_typed
from sparkserve.recipes.foreign.keys import is_foreign, with_includes
from sparkserve.recipes.foreign.translate import UserChoices, translate
from sparkserve.recipes.schema import Evidence, Image, Recipe, Setting, Weights, Wheel

STARTER = "qwen3-4b"
_SUFFIXES = (".yaml", ".yml")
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

    def changed(self, **keys: Any) -> "LoadedRecipe":
        return replace(self, recipe=self.recipe.model_copy(update=keys))


def catalogue(folder: Path | None = None) -> dict[str, Path]:
    """The recipes of `folder/recipes`, over those of the user's home, over those that sparkserve ships."""
    found: dict[str, Path] = {}
    for root in dict.fromkeys((project_root(), *((home_folder(folder), folder) if folder else ()))):
        found |= {path.stem: path for path in (root / "recipes").glob("*") if path.suffix in _SUFFIXES}
    return dict(sorted(found.items()))


def recipe_name(reference: str) -> str:
    """The name that a recipe's container, state folder and logs go by."""
    if model := named_model(reference):
        return _as_name(model.name)
    path = Path(reference)
    stem = path.stem if path.suffix in _SUFFIXES else path.name
    return re.sub(r"[^\w.-]+", "-", stem, flags=re.ASCII).strip(".-")[:100] or "recipe"


def find_recipe(reference: str, folder: Path) -> Path:
    """Find a recipe's file. `reference` is a path, or a name in the catalogue of `folder`."""
    known = catalogue(folder)
    if reference in known:
        return known[reference]
    for base in (Path(), folder, folder / "recipes", project_root() / "recipes", Path("recipes")):
        for suffix in ("", *_SUFFIXES):
            if os.path.exists(path := base / f"{reference}{suffix}") and not path.is_dir():
                return path
    guess = ", ".join(name for name in known if name.startswith(f"{reference}-")) or nearest(reference, known)
    raise refuse(
        "unknown-recipe",
        f"there is no recipe or file named {clip(reference)!r}",
        (f"Did you mean {guess}? " if guess else "") + "`sparkserve list` shows the catalogue.",
    )


def load_recipe(path: Path) -> LoadedRecipe:
    label = f"recipes/{path.name}" if path.parent.name == "recipes" else str(path)
    document = as_typed(load_yaml(read_text(path), label))
    if isinstance(document.data, dict) and is_foreign(document.data):
        return read_foreign(with_includes(document, path), path, locked_table(), UserChoices())
    return replace(parse_recipe(document, recipe_name(str(path))), path=path)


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
            "Start from recipes/demo.yaml.",
        )
    findings = [
        error(
            "duplicate-key",
            f"{_dotted(twice.path)} is given twice "
            f"({document.label}, lines {twice.first_line} and {twice.line})",
            "Delete one of the two.",
        )
        for twice in document.duplicates
    ]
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
            allowed = (_PARTS[path[0]] if len(path) > 1 else Recipe).model_fields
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
            found = "" if path[0] == "env" else f" is {clip(repr(problem['input']), 80)}"
            fix = "docs/recipes.md describes each key. Put text that looks like a number in quotes."
            yield error("bad-recipe", f"{key}{found} ({where}): {problem['msg']}", fix)
