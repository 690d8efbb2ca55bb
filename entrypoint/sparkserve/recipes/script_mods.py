"""Find a recipe's `run.sh` mods: folders or zip files that patch the image."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, error, nearest, warning
from sparkserve.base.paths import home_folder
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.mod_files import MAX_BYTES as MAX_BYTES
from sparkserve.recipes.mod_files import MAX_FILES as MAX_FILES
from sparkserve.recipes.mod_files import SCRIPT as SCRIPT
from sparkserve.recipes.mod_files import files_of as files_of
from sparkserve.recipes.mod_files import mod_name as mod_name
from sparkserve.recipes.mod_files import why_unusable
from sparkserve.recipes.mods import known_mods
from sparkserve.recipes.sources.layout import MANIFEST, layout_of
from sparkserve.recipes.sources.scripts import new_scripts
from sparkserve.recipes.sources.store import (
    EUGR,
    how_to_add,
    source_names,
    split_reference,
    tree_holding,
    tree_of,
)

_EUGRS_CLONE = "spark-vllm-docker"
_LEVELS = 4  # a recipe may lie in recipes/4x-spark-cluster/ of a checkout, or deeper in a registry
# Mods that start a background job, which no image layer can hold.
_UNNEEDED = {"drop-caches": "the supervisor releases the weights' page cache itself"}


def locate(reference: str, recipe: Path | None, folder: Path, search: str | None = None) -> Path | None:
    """Find a run.sh mod. A leading `mods/` is optional, and `search` is MODS_PATH."""
    without_script = None
    for path in _candidates(reference, recipe, folder, search):
        if os.path.isfile(path / SCRIPT) or os.path.isfile(path):
            return path
        without_script = without_script or (path if os.path.isdir(path) else None)
    return without_script


def _candidates(reference: str, recipe: Path | None, folder: Path, search: str | None) -> Iterator[Path]:
    """sparkrun's order, with the user's own folders before eugr's repository.

    That is: the source that `@SOURCE/` names and no other; beside the recipe; its repository; eugr's.
    """
    sources = source_names(folder)
    if scoped := split_reference(reference):
        reference = scoped[1]
        if scoped[0] in sources:
            tree = tree_of(scoped[0], folder)
            yield from _under(tree.path, reference, tree.name)
            return
    above = recipe.absolute().parents[:_LEVELS] if recipe else ()
    if recipe and (own := tree_holding(recipe)):
        for base in recipe.absolute().parents:
            if base.is_relative_to(own.path):
                yield from _under(base, reference, own.name)
        above = ()
    bases = [*above, folder.absolute(), home_folder(folder)]
    for base in bases:
        yield from _under(base, reference)
    for each in filter(None, (search or "").split(":")):
        yield from _under(listed := Path(os.path.expanduser(each)).absolute(), reference)
        yield listed / reference.removeprefix("mods/")
    for name in () if scoped else sources:
        yield from _under(tree_of(name, folder).path, reference, name)
    clones = [base / _EUGRS_CLONE for base in (*bases, folder.absolute().parent, Path.home())]
    for clone in (*clones, *sorted((Path.home() / ".cache/sparkrun/registries").glob("*"))):
        yield from _under(clone, reference)


def _under(base: Path, reference: str, source: str | None = None) -> Iterator[Path]:
    yield from (base / middle / os.path.expanduser(reference) for middle in ("", "mods"))
    if source or os.path.isfile(base / MANIFEST):
        bare = reference.removeprefix("mods/")
        yield from (mods / bare for mods in (*layout_of(base, source).mods, *([base] if source else ())))


def source_for(reference: str, folder: Path) -> str | None:
    """The source that is not here yet, and in which sparkrun would look for this mod."""
    name = scoped[0] if (scoped := split_reference(reference)) else EUGR
    return None if name in source_names(folder) or reference.startswith(("/", "~", ".")) else name


def _missing(reference: str, where: str, folder: Path) -> Finding:
    if source := source_for(reference, folder):
        why = "sparkrun takes such mods from eugr/spark-vllm-docker: run" if source == EUGR else "Run"
        fix = f"{why} {how_to_add(source)}, or set MODS_PATH to the folder that has it."
    else:
        fix = "Check its name, run `sparkserve source update`, or set MODS_PATH to the folder that has it."
    fix += f" To do without it, pass --skip-mods {mod_name(reference)}."
    return error("missing-mod", f"the mod {clip(reference)} is not here ({where})", fix)


def resolve(
    loaded: LoadedRecipe, more: Sequence[str], skipped: str | None, folder: Path, search: str | None = None
) -> tuple[LoadedRecipe, list[Finding]]:
    """The recipe with each mod as a full path. `more` is from --apply-mod, and `skipped` from SKIP_MODS."""
    wanted = [
        (
            reference,
            locate(reference, loaded.mods_beside or loaded.path, folder, search),
            loaded.document.where("script_mods", position),
        )
        for position, reference in enumerate(loaded.recipe.script_mods)
    ]
    names = [mod_name(reference) for reference, _, _ in wanted]
    skip = (
        set(names) if skipped == "all" else {mod_name(n.strip()) for n in (skipped or "").split(",")} - {""}
    )
    wanted = [mod for mod in wanted if mod_name(mod[0]) not in skip]
    for reference in more:
        path = Path(os.path.expanduser(reference)).absolute()
        wanted.append((reference, path if os.path.exists(path) else None, "--apply-mod"))

    findings = list(_review_skips(skip, names, loaded))
    ours, scripts = list(loaded.recipe.mods), []
    for reference, found, where in wanted:
        name = mod_name(reference)
        if name in known_mods() and not (found and why_unusable(found) is None):
            ours.append(name)
        elif name in _UNNEEDED:
            message = f"the mod {name} is left out ({where}): {_UNNEEDED[name]}"
            findings.append(warning("mod-skipped", message, "Nothing; `sparkserve doctor` covers the rest."))
        elif found is None:
            findings.append(_missing(reference, where, folder))
            scripts.append(reference)
        else:
            if problem := why_unusable(found):
                fix = f"A mod is a folder or a zip file with {SCRIPT} at its top."
                findings.append(error("bad-mod", f"the mod {found} {problem} ({where})", fix))
            else:
                findings += [script.finding for script in new_scripts([os.path.normpath(found)])]
            scripts.append(os.path.normpath(found))
    return loaded.changed(mods=list(dict.fromkeys(ours)), script_mods=list(dict.fromkeys(scripts))), findings


def _review_skips(skip: set[str], names: list[str], loaded: LoadedRecipe) -> Iterator[Finding]:
    if left_out := [name for name in names if name in skip]:
        message = f"SKIP_MODS leaves out {', '.join(left_out)}"
        yield warning("mod-skipped", message, "Remove the flags that need their files or patches, too.")
    for name in sorted(skip - set(names)):
        guess = nearest(name, names)
        fix = f"Did you mean {guess}?" if guess else "Nothing, if it is meant for another recipe."
        yield warning("unused-setting", f"{loaded.name} has no mod {clip(name)} for SKIP_MODS to skip", fix)
