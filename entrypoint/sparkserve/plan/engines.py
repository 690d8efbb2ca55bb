"""What a look inside another image showed. It is kept, so that a dry run can check flags without Docker."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sparkserve.plan.flags.table import FlagTable
from sparkserve.plan.paths import cache_root
from sparkserve.plan.recipe import Recipe
from sparkserve.plan.script_mods import files_of


@dataclass(frozen=True)
class Engine:
    image_id: str
    """The image, with the recipe's wheels and mods, that was looked at."""
    flags: str | None
    """The output of `flags/extract.py`. None where that failed."""
    complete: bool
    """False when the image's plugins, which can add values, would not load."""
    has_platform: bool
    """It brings a vLLM platform plugin of its own, and vLLM allows only one."""
    digest: str | None
    """NAME@sha256:DIGEST, if the image came from a registry."""

    @property
    def table(self) -> FlagTable | None:
        return replace(FlagTable.parse(self.flags), exact=self.complete, locked=False) if self.flags else None


Sighting = Engine | Literal["remembered", "unseen", "absent", "no-docker"]
"""What is known of the recipe's image: a fresh look, whatever an earlier start saw, nothing yet, that this
machine lacks it, or that only our own engine can run (plain Compose and native mode)."""


def engine_file(recipe: Recipe) -> Path:
    """Editing a mod makes its earlier table unknown again."""
    mods = [Path(mod) for mod in recipe.script_mods]
    files = [
        file for mod in mods for file in (files_of(mod) if mod.is_dir() else [mod]) if os.path.lexists(file)
    ]
    parts = [
        [recipe.image.name, recipe.image.python] if recipe.image else recipe.device,
        [wheel.model_dump() for wheel in recipe.wheels],
        [(str(file), file.lstat().st_size, file.lstat().st_mtime_ns) for file in files],
    ]
    return cache_root() / "engines" / f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]}.json"


def remembered(recipe: Recipe) -> Engine | None:
    """None also for a damaged file, which the next start writes anew."""
    try:
        engine = Engine(**json.loads(engine_file(recipe).read_bytes()))
        return engine if engine.table else None
    except (OSError, ValueError, TypeError, KeyError):
        return None
