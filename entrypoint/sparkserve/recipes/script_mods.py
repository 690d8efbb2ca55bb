"""Find a recipe's `run.sh` mods: folders or zip files that patch the image."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, error, nearest, warning
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.mods import known_mods

SCRIPT = "run.sh"
MAX_FILES = 10_000
MAX_BYTES = 4 * 10**9

_EUGR = "spark-vllm-docker"
_EUGR_URL = f"https://github.com/eugr/{_EUGR}"
_LEVELS = 4  # a recipe may lie in recipes/4x-spark-cluster/ of a checkout, or deeper in a registry
# Mods that start a background job, which no image layer can hold.
_UNNEEDED = {"drop-caches": "the supervisor releases the weights' page cache itself"}


def mod_name(reference: str) -> str:
    return Path(reference).name.removesuffix(".zip")


def locate(reference: str, recipe: Path | None, folder: Path, search: str | None = None) -> Path | None:
    """Find a run.sh mod.

    Beside the recipe, in the checkout that holds it, in ours, in the folders of `search` (MODS_PATH), or in
    a clone of eugr's repository. A leading `mods/` is optional.
    """
    bases = [*(recipe.absolute().parents[:_LEVELS] if recipe else ()), folder.absolute()]
    listed = [Path(os.path.expanduser(each)).absolute() for each in (search or "").split(":") if each]
    clones = [base / _EUGR for base in (*bases, folder.absolute().parent, Path.home())]
    bases += [*listed, *clones, *_sparkruns_clones()]
    if reference.startswith("@"):  # sparkrun's @registry/path, of which only a local copy can be used
        reference = reference.partition("/")[2] or reference
    paths = [base / middle / os.path.expanduser(reference) for base in bases for middle in ("", "mods")]
    paths += [base / reference.removeprefix("mods/") for base in listed]
    scripted = next((path for path in paths if os.path.isfile(path / SCRIPT) or os.path.isfile(path)), None)
    return scripted or next(filter(os.path.isdir, paths), None)


def _sparkruns_clones() -> list[Path]:
    """The registries that sparkrun has fetched, eugr's among them."""
    return sorted((Path.home() / ".cache/sparkrun/registries").glob("*"))


def files_of(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {".git", "__pycache__"})
        links = [name for name in folders if Path(root, name).is_symlink()]
        yield from (Path(root, name) for name in sorted([*names, *links]))


def resolve(
    loaded: LoadedRecipe, more: Sequence[str], skipped: str | None, folder: Path, search: str | None = None
) -> tuple[LoadedRecipe, list[Finding]]:
    """The recipe with each mod as a full path. `more` is from --apply-mod, and `skipped` from SKIP_MODS."""
    wanted = [
        (
            reference,
            locate(reference, loaded.path, folder, search),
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
        if name in known_mods() and not (found and _problem(found) is None):
            ours.append(name)
        elif name in _UNNEEDED:
            message = f"the mod {name} is left out ({where}): {_UNNEEDED[name]}"
            findings.append(warning("mod-skipped", message, "Nothing; `sparkserve doctor` covers the rest."))
        elif found is None:
            message = f"the mod {clip(reference)} is not here ({where})"
            fix = (
                f"sparkrun takes such mods from eugr's repository: run `git clone {_EUGR_URL}` beside the "
                "recipe, or set MODS_PATH to the folder that has it. "
                f"To do without it, pass --skip-mods {name}."
            )
            findings.append(error("missing-mod", message, fix))
            scripts.append(reference)
        else:
            if problem := _problem(found):
                fix = f"A mod is a folder or a zip file with {SCRIPT} at its top."
                findings.append(error("bad-mod", f"the mod {found} {problem} ({where})", fix))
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


def _problem(path: Path) -> str | None:
    try:
        if path.is_dir():
            if not (path / SCRIPT).is_file():
                return f"has no {SCRIPT}"
            sizes = [
                file.lstat().st_size for file, _ in zip(files_of(path), range(MAX_FILES + 1), strict=False)
            ]
        else:
            with zipfile.ZipFile(path) as archive:
                if SCRIPT not in archive.namelist():
                    return f"has no {SCRIPT} at its top"
                sizes = [member.file_size for member in archive.infolist()]
    except zipfile.BadZipFile:
        return "is not a zip file"
    except OSError as problem:
        return f"cannot be read: {problem.strerror}"
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_BYTES:
        return f"passes the limit of {MAX_FILES:,} files or {MAX_BYTES // 10**9} GB"
    return None
