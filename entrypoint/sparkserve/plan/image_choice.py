"""Which image a recipe runs on, and whose flag table checks it."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.base.paths import cache_root, run_command
from sparkserve.engines.known import ENGINES
from sparkserve.flags.table import FlagTable, locked_table, shipped_table
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.schema import Image, Recipe
from sparkserve.recipes.script_mods import files_of, mod_name


@dataclass(frozen=True)
class Engine:
    """What the launcher saw of the vLLM in an image."""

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


ImageKnowledge = Engine | Literal["remembered", "unseen", "absent", "no-docker"]
"""What is known of the recipe's image: a fresh look, whatever an earlier start saw, nothing yet, that this
machine lacks it, or that only our own engine can run (plain Compose and native mode)."""


def engine_file(recipe: Recipe) -> Path:
    """The file that remembers what was seen in the recipe's image. Editing a mod changes its name."""
    mods = [Path(mod) for mod in recipe.script_mods]
    files = [
        file for mod in mods for file in (files_of(mod) if mod.is_dir() else [mod]) if os.path.lexists(file)
    ]
    parts = [
        [recipe.image.name, recipe.image.python] if recipe.image else recipe.device,
        [wheel.model_dump() for wheel in recipe.wheels],
        [(str(file), file.lstat().st_size, file.lstat().st_mtime_ns) for file in files],
        *([] if recipe.engine == "vllm" else [recipe.engine]),
    ]
    return cache_root() / "engines" / f"{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]}.json"


def remembered(recipe: Recipe) -> Engine | None:
    """What an earlier start saw in the image. None also for a damaged file, which a start writes anew."""
    try:
        engine = Engine(**json.loads(engine_file(recipe).read_bytes()))
        return engine if engine.table else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


OURS = "sparkserve"
"""As RECIPE_IMAGE or a recipe's image, it means our own."""

_HOW_TO_DROP = f"Or drop them, and run on our image: -t {OURS} --skip-mods all"
_PUBLISHED = {"vllm-node": "eugr/spark-vllm:latest", "vllm-node-b12x": "eugr/spark-vllm-b12x:latest"}


@dataclass(frozen=True)
class Choice:
    """A recipe with its image decided, and the flag table that goes with that image."""

    loaded: LoadedRecipe
    table: FlagTable
    engine: Engine | None
    findings: list[Finding]


def choose_image(loaded: LoadedRecipe, named: Entry | None, seen: ImageKnowledge) -> Choice:
    """Decide between the recipe's image and ours. `named` is RECIPE_IMAGE, if it is set."""
    image, where = loaded.recipe.image, loaded.document.where("image")
    findings: list[Finding] = []
    if named:
        name, where = named.value.strip(), f"RECIPE_IMAGE, {named.origin}"
        image = (
            image.model_copy(update={"name": name, "build_args": [], "build": None})
            if image
            else Image.model_validate({"name": name})
        )
    if loaded.recipe.engine != "vllm":
        _require_own_image(loaded, image, where)
    if image and image.name == OURS:
        if image.command:
            message = f"{loaded.name} starts through another image's own command, which ours lacks ({where})"
            findings.append(error("needs-image", message, "Remove that setting, or choose another recipe."))
        image = None
    elif image and image.is_local_tag and not (named or image.command) and loaded.recipe.engine == "vllm":
        tied = _ties(loaded, image)
        if seen in ("absent", "no-docker") and not tied:
            message = f"our image stands in for {image.name} ({where}), which {_why_not(seen)}"
            findings.append(warning("our-image", message, f"Nothing. To use that one: {_how_to_get(image)}"))
            image = None
        elif seen == "absent":
            message = f"{image.name} ({where}) {_why_not(seen)}, and {tied} belong to its vLLM, not to ours"
            findings.append(error("needs-image", message, f"{_how_to_get(image)} {_HOW_TO_DROP}"))
        elif seen in ("remembered", "unseen"):
            otherwise = (
                f"must be on this machine, because of {tied}"
                if tied
                else "is used if this machine has it; otherwise ours is"
            )
            fix = (
                f"If it is not: {_how_to_get(image)} {_HOW_TO_DROP}"
                if tied
                else f"To always use ours, pass -t {OURS}."
            )
            findings.append(warning("local-image", f"the image {image.name} ({where}) {otherwise}", fix))
    elif image and seen == "absent":
        findings.append(error("needs-image", f"{image.name} ({where}) {_why_not(seen)}", _how_to_get(image)))

    loaded = loaded.changed(image=image)
    if not loaded.recipe.needs_container:
        return Choice(loaded, locked_table(), None, findings)
    if seen == "no-docker":
        findings.append(_needs_launcher(loaded, where))
    engine = seen if isinstance(seen, Engine) else remembered(loaded.recipe) if seen == "remembered" else None
    if image:
        findings += _review(image, engine, where)
        if loaded.recipe.warmup:
            message = f"`warmup` names modules of our image's FlashInfer, and is left out on {image.name}"
            findings.append(warning("key-not-followed", message, "Nothing; vLLM compiles them at first use."))
            loaded = loaded.changed(warmup=[])
    table = (engine and engine.table) or replace(shipped_table(loaded.recipe.engine), exact=False)
    return Choice(loaded, table, engine, findings)


def _require_own_image(loaded: LoadedRecipe, image: Image | None, where: str) -> None:
    """Refuse what only vLLM can have: our image, our mods, and an image's own command."""
    title, problems = ENGINES[loaded.recipe.engine].title, []
    if image is None or image.name == OURS:
        message = f"{loaded.name} runs on {title}, and our image has only vLLM ({where})"
        problems.append(
            error("needs-image", message, f"Name an image that has {title}, in the recipe or with -t.")
        )
    for key, given in (("mods", loaded.recipe.mods), ("image.command", image and image.command)):
        if given:
            message = f"`{key}` works only with vLLM ({loaded.document.where(*key.split('.'))})"
            problems.append(
                error("bad-recipe", message, f"Remove it, or remove `engine: {loaded.recipe.engine}`.")
            )
    if problems:
        raise Refusal(*problems)


def _ties(loaded: LoadedRecipe, image: Image) -> str:
    """What makes a recipe depend on its own image."""
    mods = ", ".join(map(mod_name, loaded.recipe.script_mods))
    ties = [
        f"the mods {mods}" if mods else "",
        f"the build arguments {' '.join(image.build_args)}" if image.build_args else "",
    ]
    return " and ".join(filter(None, [*ties, "the recipe's wheels" if loaded.recipe.wheels else ""]))


def _why_not(seen: ImageKnowledge) -> str:
    return "is not on this machine" if seen == "absent" else f"only {run_command()} can start, with Docker"


def _how_to_get(image: Image) -> str:
    if image.build:
        return image.build
    published = _PUBLISHED.get(image.name.removesuffix(":latest"))
    if published and set(image.build_args) <= {"--exp-b12x"}:
        return f"Pass -t {published}, or `docker pull` that and tag it {image.name}."
    if image.name.startswith("vllm-node") or image.build_args:
        command = " ".join(["./build-and-copy.sh", "-t", image.name, *image.build_args])
        return f"Run `{command}` in the recipe's checkout of spark-vllm-docker."
    return f"Build or `docker load` {image.name}, or name another image with -t."


def _needs_launcher(loaded: LoadedRecipe, where: str) -> Finding:
    recipe = loaded.recipe
    what = f"the image {recipe.image.name} ({where})" if recipe.image else "an image with its mods and wheels"
    fix = f"Start it with {run_command()}, without --native."
    if not recipe.own_command and not recipe.wheels and recipe.engine == "vllm":
        fix += f" To try it on our engine alone, set RECIPE_IMAGE={OURS}"
        if recipe.script_mods:
            fix += " and SKIP_MODS=all"
    return error("needs-image", f"{loaded.name} needs {what}, which plain Compose and native mode lack", fix)


def _review(image: Image, engine: Engine | None, where: str) -> Iterator[Finding]:
    if image.is_local_tag:
        return
    if "@sha256:" not in image.name:
        fix = (
            f"Pin what this machine has: {engine.digest}"
            if engine and engine.digest
            else f"Pin it as NAME@sha256:DIGEST, from `docker buildx imagetools inspect {image.name}`."
        )
        yield warning("moving-tag", f"the tag {image.name} ({where}) can name another image tomorrow", fix)
    if image.build_args:
        message = (
            f"{image.name} comes ready-made, so the build arguments {' '.join(image.build_args)} do nothing"
        )
        yield warning("key-not-followed", message, "Remove them, or build that image and name its local tag.")


# Earlier names.
Sighting = ImageKnowledge
