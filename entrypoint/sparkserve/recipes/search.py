"""Search the catalogue and the sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.files import read_text
from sparkserve.base.findings import Finding, Refusal
from sparkserve.base.yamlfile import load_yaml
from sparkserve.recipes.catalogue import catalogue, load_recipe
from sparkserve.recipes.sources.store import recipes_of_sources

_RECIPE_KEYS = {"model", "command", "extends", "include"}


@dataclass(frozen=True)
class Match:
    name: str
    """What `run` takes."""
    model: str | None
    nodes: int | None
    description: str | None
    problem: str | None
    """Why the file cannot be read as a recipe. `check` finds more."""


def search(words: Sequence[str], folder: Path) -> list[Match]:
    """The recipes that have every word in their name, their model or their description."""
    matches = []
    for name, path in (catalogue(folder) | recipes_of_sources(folder)).items():
        if match := _describe(name, path, folder):
            text = f"{name} {match.model or ''} {match.description or ''}".casefold()
            if all(word in text for word in " ".join(words).casefold().split()):
                matches.append(match)
    return matches


def is_recipe(path: Path) -> bool:
    """False for a repository's other YAML files. A file that cannot be read may be a recipe."""
    try:
        data = load_yaml(read_text(path), path.name).data
    except Refusal:
        return True
    return isinstance(data, dict) and bool(_RECIPE_KEYS & data.keys())


def _describe(name: str, path: Path, folder: Path) -> Match | None:
    try:
        loaded = load_recipe(path, folder)
    except Refusal as refusal:
        return Match(name, None, None, None, _first_error(refusal.findings)) if is_recipe(path) else None
    recipe = loaded.recipe
    return Match(name, recipe.model.repo, recipe.nodes, recipe.description, _first_error(loaded.findings))


def _first_error(findings: Sequence[Finding]) -> str | None:
    return next((finding.message for finding in findings if finding.level == "error"), None)
