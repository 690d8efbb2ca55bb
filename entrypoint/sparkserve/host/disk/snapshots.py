"""The weights in the Hugging Face cache, by commit. Only files that sparkserve fetched are removed."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from sparkserve.base.console import say
from sparkserve.base.files import is_held
from sparkserve.host.disk.item import Item, folder_size
from sparkserve.host.disk.users import User
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.needs import weights_of

RECENT_DAYS = 7


def weight_items(hub: Path, users: Collection[User]) -> Iterator[Item]:
    for folder in sorted(hub.glob("models--*")):
        yield from _of_repository(
            RepoCache(hub, folder.name.removeprefix("models--").replace("--", "/")), users
        )


def _of_repository(cache: RepoCache, users: Collection[User]) -> Iterator[Item]:
    commits = {user.name: set(_commits_of(user, cache)) for user in users}
    busy = "it is being downloaded" if is_held(cache.records / "lock") else None
    ours = {path.name for path in cache.downloads.glob("*")}
    snapshots = {
        path: frozenset(name for name in commits if path.name in commits[name])
        for path in cache.folder.glob("snapshots/*")
    }
    counted: set[Path] = set()
    # A shared file is counted with the snapshot that is the likelier to stay.
    for snapshot in sorted(snapshots, key=lambda path: (not snapshots[path], -path.stat().st_mtime)):
        files, changed_at = set(_files_of(snapshot).values()), snapshot.stat().st_mtime
        own = {file for file in files if file.name in ours}
        size = sum(file.stat().st_size for file in (own or files) - counted)
        counted |= own or files
        recent = not any(snapshots.values()) and time.time() - changed_at < RECENT_DAYS * 86400
        spared = busy or (None if own else "sparkserve has no record of downloading it")
        name, remove = f"{cache.repo}@{snapshot.name[:12]}", partial(_remove_snapshot, cache, snapshot)
        yield Item("weights", name, size, changed_at, remove, snapshots[snapshot], spared, recent)
    if size := folder_size(unfinished := cache.records / "partial"):
        recipes, changed_at = frozenset(name for name in commits if commits[name]), unfinished.stat().st_mtime
        recent = time.time() - changed_at < RECENT_DAYS * 86400
        remove = partial(_remove_unfinished, cache, unfinished)
        yield Item("weights", f"{cache.repo}@unfinished", size, changed_at, remove, recipes, busy, recent)


def _commits_of(user: User, cache: RepoCache) -> Iterator[str]:
    """Yield the commits of this repository that a recipe may serve."""
    if user.record and user.record.recipe.model.repo == cache.repo and user.record.model_commit:
        yield user.record.model_commit
    for recipe, argv in user.forms():
        named = {recipe.model.repo, recipe.drafter.repo if recipe.drafter else None}
        for weights in weights_of(recipe, argv) if cache.repo in named else ():
            if weights.repo == cache.repo and (commit := cache.known_commit(weights.revision)):
                yield commit
        for word in (*argv, recipe.model.repo):  # as when MODEL_PATH is a snapshot's folder
            if rest := word.partition(f"{cache.folder.name}/snapshots/")[2]:
                yield rest[:40]


def _files_of(snapshot: Path) -> dict[Path, Path]:
    """Map each name in a snapshot to the file that holds its bytes."""
    names = (Path(root, name) for root, _, names in os.walk(snapshot) for name in names)
    return {name: name.resolve() for name in names if name.is_file()}


def _remove_snapshot(cache: RepoCache, snapshot: Path) -> None:
    with cache.locked(say):
        others = [each for each in snapshot.parent.iterdir() if each != snapshot]
        shared = {file for other in others for file in _files_of(other).values()}
        for link, blob in _files_of(snapshot).items():
            if link.is_symlink() and (cache.downloads / blob.name).exists():
                link.unlink()
                if blob not in shared:
                    (cache.folder / "blobs" / blob.name).unlink(missing_ok=True)
        for mark in cache.downloads.iterdir():
            if not (cache.folder / "blobs" / mark.name).exists():
                mark.unlink()
        if not _files_of(snapshot):
            shutil.rmtree(snapshot)
        _remove_if_empty(cache)


def _remove_unfinished(cache: RepoCache, folder: Path) -> None:
    with cache.locked(say):
        shutil.rmtree(folder)
        _remove_if_empty(cache)


def _remove_if_empty(cache: RepoCache) -> None:
    """Remove a repository's folder once only records are left. A copy of somebody's edit is no record."""
    holding = (
        cache.folder / "blobs",
        cache.folder / "snapshots",
        cache.records / "partial",
        cache.records / "replaced",
    )
    if not any(names for folder in holding for _, _, names in os.walk(folder)):
        shutil.rmtree(cache.folder)
