"""The files that a worker needs, and where each belongs on it."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.findings import refuse
from sparkserve.host.compose import Site
from sparkserve.host.mounts import flag_files, model_folder
from sparkserve.plan.launch import Launch, NodePlan
from sparkserve.weights.cache import RepoCache, snapshot_manifest
from sparkserve.weights.ensure import cached_snapshot
from sparkserve.weights.manifest import Manifest
from sparkserve.weights.needs import weights_of
from sparkserve.weights.part import wanted_files
from sparkserve.weights.source import Snapshot, Weights, hub_cache
from sparkserve.weights.verify import stamp_name

MAX_FILES = 10_000


@dataclass(frozen=True)
class Item:
    name: str
    source: Path
    """On the head. The other paths are on the worker."""
    size: int
    digest: str | None
    """The Hub's. Without one, the head's file is hashed when it must be."""
    version: str
    """Changes whenever the head's file does."""
    path: Path
    blob: Path
    """Where the bytes go. In the Hugging Face cache `path` is a link to it; elsewhere the two are one."""
    partial: Path


@dataclass(frozen=True)
class Origin:
    """What a worker's cache must record to serve a repository without the Hub."""

    revision: str | None
    manifest: Manifest


@dataclass(frozen=True)
class FileSet:
    label: str
    folder: Path
    items: tuple[Item, ...]
    records: Path
    """The worker's folder for the stamps of the files that have been hashed there."""
    origin: Origin | None = None
    users_own: bool = False
    """A file in it that sparkserve did not put there is never replaced."""


def file_sets_for(launch: Launch, node: NodePlan, site: Site) -> tuple[FileSet, ...]:
    """List the files that a worker needs. Of the weights, only those that the head has already."""
    file_sets = [
        _from_cache(weights, snapshot, launch.host_env, site)
        for weights in weights_of(launch.recipe, node.argv)
        if (snapshot := cached_snapshot(weights, launch.host_env))
    ]
    own = site.state / launch.name / "copied"
    if (named := model_folder(launch)) and (model := Path(named)).exists():
        folder, files = (model, _files_under(model)) if model.is_dir() else (model.parent, iter([model]))
        items = tuple(_plain(str(file), file, file, folder) for file in files)
        file_sets.append(FileSet(named, folder, items, own / "model", users_own=True))
    if copies := flag_file_copies(launch, node, site):
        items = tuple(_plain(copy.name, file, copy, copy.parent) for file, copy in copies.items())
        file_sets.append(FileSet("the files that flags name", own / "files", items, own / "flags"))
    return tuple(file_sets)


def flag_file_copies(launch: Launch, node: NodePlan, site: Site) -> dict[Path, Path]:
    """Map each file that a flag names to its copy on a worker, which reads templates and plugins too."""
    folder = site.state / launch.name / "copied" / "files"
    return {file: folder / f"{_key(str(file))}-{file.name}" for file in flag_files(launch, node)}


def _from_cache(weights: Weights, snapshot: Snapshot, env: Mapping[str, str], site: Site) -> FileSet:
    there = RepoCache(site.hub_cache, weights.repo)
    present = snapshot_manifest(snapshot, weights.tensors)
    items = []
    for entry in wanted_files(present, weights, snapshot.folder).files:
        name, source = stamp_name(snapshot.commit, entry), snapshot.folder / entry.path
        path = there.snapshot(snapshot.commit) / entry.path
        if digest := entry.digest:
            items.append(
                Item(name, source, entry.size, digest, digest, path, there.blob(entry), there.partial(entry))
            )
        else:
            items.append(_plain(name, source, path, there.records))
    listing = RepoCache(hub_cache(env), weights.repo).manifest(snapshot.commit, weights.tensors) or present
    return FileSet(weights.repo, there.folder, tuple(items), there.records, Origin(weights.revision, listing))


def _plain(name: str, source: Path, path: Path, scratch: Path) -> Item:
    status = source.stat()
    version = _key(f"{source} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return Item(name, source, status.st_size, None, version, path, path, scratch / f".{_key(name)}.partial")


def _files_under(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, without hidden ones such as a clone's `.git`."""
    count, waiting = 0, [folder]
    while waiting:
        for path in sorted(waiting.pop().iterdir()):
            if path.name.startswith("."):
                continue
            if (count := count + 1) > MAX_FILES:
                message = f"{folder} holds more than {MAX_FILES:,} files, too many to copy to the other nodes"
                raise refuse("model-path", message, "Set MODEL_PATH to the folder with config.json.")
            if path.is_dir():
                waiting.append(path)
            elif path.is_file():
                yield path


def _key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


# Earlier names.
Parcel = FileSet
parcels_for = file_sets_for
