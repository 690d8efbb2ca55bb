"""One repository's folder in the Hugging Face cache, and our records about it.

The layout (`blobs/`, `snapshots/`, `refs/`) is the ordinary one, so other tools share the files. Our records
sit beside them in `sparkserve/`, where the host and the container both see them.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkserve.base.console import Say
from sparkserve.base.files import holding, write_atomically
from sparkserve.base.findings import refuse
from sparkserve.base.paths import cache_root
from sparkserve.weights.files import CONFIG_NAMES, absent_shards, is_always_read, is_weight
from sparkserve.weights.headers import CheckpointError, read_index, read_json, shards_of
from sparkserve.weights.manifest import DIGEST, FileEntry, Manifest
from sparkserve.weights.source import COMMIT, Snapshot

DEFAULT_BRANCH = "main"

_FORMAT = 1
_HELD = "revisions.json"
_VERIFIED = "verified.json"
_UNUSABLE = (ValueError, KeyError, TypeError, AttributeError)
"""What reading an absent or damaged listing raises. It can be inferred instead, or fetched again."""


class RepoCache:
    def __init__(self, hub_cache: Path, repo: str) -> None:
        self.repo = repo
        self.folder = hub_cache / f"models--{repo.replace('/', '--')}"
        self.records = self.folder / "sparkserve"
        self.downloads = self.records / "downloaded"
        """Holds an empty file for each blob that sparkserve fetched."""
        # For a cache that we may read but not write, as a root container leaves it.
        key = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:16]
        self._spare_records = cache_root() / "weights" / key

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def blob(self, entry: FileEntry) -> Path:
        return self.folder / "blobs" / str(entry.digest)

    def partial(self, entry: FileEntry) -> Path:
        return self.records / "partial" / str(entry.digest)

    def stored_bytes(self) -> int:
        """Of the whole and the partial downloads."""
        return sum(
            file.stat().st_size for file in (*self.folder.glob("blobs/*"), *self.records.glob("partial/*"))
        )

    def note_download(self, entry: FileEntry) -> None:
        """Record that sparkserve fetched this blob, and so may remove it."""
        self.downloads.mkdir(exist_ok=True)
        (self.downloads / str(entry.digest)).touch()

    def known_commit(self, revision: str | None) -> str | None:
        """The commit that the revision is pinned or held to, or else the one that another tool fetched."""
        name = revision or DEFAULT_BRANCH
        if COMMIT.fullmatch(name):
            return name
        return self._held().get(name) or self._referenced(name)

    def _referenced(self, name: str) -> str | None:
        ref = self.folder / "refs" / name
        commit = ref.read_text(errors="replace").strip() if ref.is_file() else ""
        return commit if COMMIT.fullmatch(commit) and self.snapshot(commit).is_dir() else None

    def hold(self, revision: str | None, commit: str, *, afresh: bool = False) -> bool:
        """Records what a branch or tag stands for. Returns whether that was news."""
        name = revision or DEFAULT_BRANCH
        if COMMIT.fullmatch(name):
            return False
        held = self._held(tolerant=afresh)
        if held.get(name) == commit:
            return False
        self._write(_HELD, {"revisions": {**held, name: commit}})
        # Other tools look a branch up here when they are offline. An entry that works is theirs.
        if self._referenced(name) is None and os.access(self.folder, os.W_OK):
            _replace_text(self.folder / "refs" / name, commit)
        return True

    def manifest(self, commit: str, tensors: str = "") -> Manifest | None:
        """The Hub's listing as we saved it, or else what another tool's download shows.

        That download must have the shards of the tensors whose names begin with `tensors`.
        """
        with suppress(*_UNUSABLE):
            if record := self._read(f"{commit}.json"):
                return Manifest(self.repo, commit, tuple(FileEntry(**entry) for entry in record["files"]))
        tree, found = self._tree_manifest(commit), self._inferred_manifest(commit, tensors)
        if tree is None or found is None:
            return tree or found
        # vLLM downloads only the files that it reads. The others' absence is no reason to go online.
        present = {entry.path for entry in found.files}
        files = tuple(entry for entry in tree.files if entry.path in present or is_always_read(entry.path))
        return Manifest(self.repo, commit, files, listed=len(files) == len(tree.files))

    def save_manifest(self, manifest: Manifest) -> None:
        self._write(f"{manifest.commit}.json", {"files": [asdict(entry) for entry in manifest.files]})

    def verified(self) -> dict[str, str]:
        """The stamps of the files that have been hashed. Losing them only costs hashing once more."""
        try:
            stamps = self._read(_VERIFIED).get("stamps")
        except CheckpointError:
            return {}
        return {name: str(stamp) for name, stamp in stamps.items()} if isinstance(stamps, dict) else {}

    def save_verified(self, stamps: Mapping[str, str], withdrawn: Collection[str] = ()) -> None:
        known = self.verified()
        updated = {name: stamp for name, stamp in {**known, **stamps}.items() if stamp not in withdrawn}
        if updated != known:
            self._write(_VERIFIED, {"stamps": updated})

    def link(self, commit: str, entry: FileEntry) -> None:
        link = self.snapshot(commit) / entry.path
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(self.blob(entry), link.parent))

    def locked(self, report: Say) -> AbstractContextManager[None]:
        """Lock the repository, so that it has one download at a time."""
        waiting = f"Waiting for another download of {self.repo} to finish."
        return holding(self.records / "lock", lambda: report(waiting))

    def _tree_manifest(self, commit: str) -> Manifest | None:
        """The listing that recent versions of huggingface_hub save."""
        with suppress(*_UNUSABLE):
            tree: dict[str, Any] = read_json(self.folder / "trees" / f"{commit}.json")
            if tree["format_version"] == 1:
                entries = (
                    FileEntry(path, facts["size"], facts.get("lfs_sha256") or facts["blob_id"])
                    for path, facts in tree["files"].items()
                )
                return Manifest(self.repo, commit, tuple(entries))
        return None

    def _inferred_manifest(self, commit: str, tensors: str) -> Manifest | None:
        """Work out the manifest from the snapshot's files.

        A link's target is named after the file's hash, so a snapshot describes itself.
        """
        folder = self.snapshot(commit)
        files = {
            str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if not path.is_dir()
        }
        try:
            index = read_index(folder)
        except CheckpointError:
            # Verification will name the damaged index.
            index = None
        absent = set(shards_of(index, tensors)) - set(files) if index else absent_shards(files)
        has_basics = any(name in files for name in CONFIG_NAMES) and any(map(is_weight, files))
        if absent or not has_basics or not all(path.exists() for path in files.values()):
            return None
        entries = (FileEntry(name, path.stat().st_size, _linked_digest(path)) for name, path in files.items())
        return Manifest(self.repo, commit, tuple(entries), listed=False)

    def _held(self, *, tolerant: bool = False) -> dict[str, str]:
        try:
            held = self._read(_HELD).get("revisions", {})
            if isinstance(held, dict) and all(COMMIT.fullmatch(str(commit)) for commit in held.values()):
                return held
            problem = f"{self.records / _HELD} holds something other than commits"
        except CheckpointError as damage:
            problem = str(damage)
        if tolerant:
            return {}
        raise refuse(
            "held-revision-unreadable",
            f"The record of which commit of {self.repo} to serve cannot be used: {problem}",
            "Pin a revision in the recipe, or take the newest with `sparkserve download RECIPE --update`.",
        )

    def _read(self, name: str) -> dict[str, Any]:
        paths = [
            folder / name for folder in (self.records, self._spare_records) if os.path.exists(folder / name)
        ]
        if not paths:
            return {}
        path = max(paths, key=os.path.getmtime)
        record = read_json(path)
        if record.get("format") != _FORMAT:
            raise CheckpointError(path, f"has format {record.get('format')!r}, not {_FORMAT}")
        return record

    def _write(self, name: str, record: Mapping[str, object]) -> None:
        text = json.dumps({"format": _FORMAT, **record}, indent=1)
        try:
            _replace_text(self.records / name, text)
        except OSError:
            _replace_text(self._spare_records / name, text)


def snapshot_manifest(snapshot: Snapshot, tensors: str = "") -> Manifest:
    """The files that a snapshot from `ensure_weights` holds, with the Hub's sizes and hashes."""
    manifest = RepoCache(snapshot.folder.parents[2], snapshot.repo).manifest(snapshot.commit, tensors)
    if manifest is None:
        raise refuse(
            "weights-missing",
            f"{snapshot.folder} is not a whole snapshot",
            "Run `sparkserve download RECIPE`.",
        )
    present = tuple(entry for entry in manifest.files if (snapshot.folder / entry.path).is_file())
    return Manifest(snapshot.repo, snapshot.commit, present, manifest.listed)


def _linked_digest(path: Path) -> str | None:
    name = Path(os.readlink(path)).name if path.is_symlink() else ""
    return name if DIGEST.fullmatch(name) else None


def _replace_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text, durable=True)
