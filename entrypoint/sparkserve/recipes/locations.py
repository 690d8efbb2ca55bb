"""Check where weights are said to be: the form of a repository and a revision, and a local folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, error
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.model_names import PAGE, REPO
from sparkserve.recipes.schema import Weights

_REVISION = re.compile(r"(?!.*\.\.)[^\s/~^:?*\[\\-][^\s~^:?*\[\\]*")


def check_names(loaded: LoadedRecipe) -> Iterator[Finding]:
    """Refuse a repository or a revision that the Hub cannot have."""
    for key, weights in (("model", loaded.recipe.model), ("drafter", loaded.recipe.drafter)):
        if weights is None:
            continue
        if fix := _repo_fix(weights, key if loaded.foreign else "repo"):
            message = f"{clip(weights.repo)} is neither a repository's name nor a full path"
            yield error("bad-recipe", f"{message} ({loaded.document.where(key, 'repo')})", fix)
        if weights.revision and not _REVISION.fullmatch(weights.revision):
            message = f"{clip(weights.revision)} is not a revision ({loaded.document.where(key, 'revision')})"
            yield error("bad-recipe", message, "Write a commit, a branch or a tag, or delete the line.")


def _repo_fix(weights: Weights, key: str) -> str | None:
    if page := PAGE.match(weights.repo):
        revision = f" and `revision: {page[2]}`" if page[2] and key == "repo" else ""
        return f"Write `{key}: {page[1].removesuffix('.git')}`{revision}."
    if weights.repo.startswith("/") or not weights.download or REPO.fullmatch(weights.repo):
        return None
    if REPO.fullmatch(weights.repo.partition(":")[0]):
        return "NAME:QUANT picks a GGUF file. Name the model's safetensors repository instead."
    return f"Write `{key}: ORG/NAME`, or a folder's full path, starting with /."


def check_model_folder(path: Path, named: str, line: str) -> Iterator[Finding]:
    """Refuse a path that is missing, or that is a level above the checkpoint.

    `named` says who gave the path, and `line` is how the line that sets it starts.
    """
    fix = f"Write {line}FOLDER, with the full path of the folder that holds config.json and the weights."
    if not os.path.exists(path):
        yield error("checkpoint-missing", f"{named} does not exist", fix)
    elif path.is_file() and path.suffix != ".gguf":
        inside = (path.parent / "config.json").is_file()
        yield error(
            "checkpoint-missing", f"{named} is a file", f"Write {line}{path.parent}" if inside else fix
        )
    elif os.access(path, os.R_OK | os.X_OK) and path.is_dir() and not _is_checkpoint(path):
        configs = [*path.glob("snapshots/*/config.json"), *path.glob("*/config.json")]
        main = path / "refs/main"
        current = main.read_text(errors="replace").strip() if main.is_file() else None
        below = sorted((config.parent for config in configs), key=lambda each: (each.name != current, each))
        fix = f"Write {line}{below[0]}" if below else fix
        yield error("checkpoint-missing", f"{named} holds no config.json", fix)


def _is_checkpoint(folder: Path) -> bool:
    return any(
        name in ("config.json", "params.json") or name.endswith(".gguf") for name in os.listdir(folder)
    )
