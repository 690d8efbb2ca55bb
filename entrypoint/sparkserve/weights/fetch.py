"""Brings files from the Hub into the cache. A file enters it only after its hash has been checked."""

import errno
import os
import shutil
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from sparkserve.base.console import Advance, ParallelTransfer, Say, format_size
from sparkserve.base.findings import Refusal, refuse
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.files import is_weight
from sparkserve.weights.hub import Hub
from sparkserve.weights.manifest import FileEntry
from sparkserve.weights.verify import stamp, stamp_name

_SPARE_BYTES = 256 * 2**20
"""Left free, so that a download does not take the last block from logs and compile caches."""
_EDITABLE_BYTES = 64 * 2**20


def fetch(
    cache: RepoCache, hub: Hub, commit: str, entries: Sequence[FileEntry], report: Say
) -> list[FileEntry]:
    """Puts the entries in place. Returns those that arrived with a wrong hash, twice."""
    try:
        with cache.locked(report):
            return _fetch(cache, hub, commit, entries, report)
    except OSError as problem:
        if problem.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _no_room(cache, f"The disk filled up while {cache.repo} was downloading") from problem
        raise


def _fetch(
    cache: RepoCache, hub: Hub, commit: str, entries: Sequence[FileEntry], report: Say
) -> list[FileEntry]:
    # Files with equal content share a blob, and another commit or process may have brought it already.
    copies: dict[str | None, list[FileEntry]] = {}
    for entry in entries:
        _keep_edit(cache, commit, entry, report)
        copies.setdefault(entry.digest, []).append(entry)
    distinct = sorted((group[0] for group in copies.values()), key=lambda entry: -entry.size)
    trusted = set(cache.verified().values())
    absent = {entry for entry in distinct if not _has_blob(cache, entry, trusted)}
    for entry in absent:
        hub.require_route(entry)
    needed = sum(max(entry.size - _size(cache.partial(entry)), 0) for entry in absent)
    if needed:
        check_room(cache, needed)
        report(
            f"Downloading {format_size(needed)} of {cache.repo} at {commit[:12]} into {cache.folder.parent}."
        )
    progress = ParallelTransfer(f"Downloading {cache.repo}", needed, report)
    stamps: dict[str, str] = {}

    def place(entry: FileEntry) -> bool:
        if entry in absent and not _download(cache, hub, commit, entry, progress.advance):
            return False
        for copy in copies[entry.digest]:
            cache.link(commit, copy)
            stamps[stamp_name(commit, copy)] = stamp(copy, cache.blob(copy))
        return True

    try:
        placed = progress.run(place, distinct)
    finally:
        cache.save_verified(dict(stamps))
    return [
        copy for entry, ok in zip(distinct, placed, strict=True) if not ok for copy in copies[entry.digest]
    ]


def _download(cache: RepoCache, hub: Hub, commit: str, entry: FileEntry, advance: Advance) -> bool:
    partial, blob = cache.partial(entry), cache.blob(entry)
    partial.parent.mkdir(exist_ok=True)
    blob.parent.mkdir(exist_ok=True)
    if _size(partial) > entry.size:
        partial.unlink()
    # The second try starts from nothing, in case the bytes kept from an earlier run were the bad ones.
    for _ in range(2):
        hub.download(commit, entry, partial, advance)
        if _is_good(entry, partial):
            if not blob.exists():  # a repaired file stays its first fetcher's
                cache.note_download(entry)
            partial.replace(blob)
            return True
        partial.unlink()
    return False


def _is_good(entry: FileEntry, file: Path) -> bool:
    return entry.matches(file, lambda _: None)


def _keep_edit(cache: RepoCache, commit: str, entry: FileEntry, report: Say) -> None:
    """Keep a copy of a changed configuration or template before a repair, since it may be someone's work."""
    file = cache.snapshot(commit) / entry.path
    if not is_weight(entry.path) and 0 < _size(file) <= _EDITABLE_BYTES and not _is_good(entry, file):
        kept = cache.records / "replaced" / time.strftime("%Y%m%d-%H%M%S") / entry.path
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, kept)
        report(f"Kept the changed {entry.path} as {kept}.")


def _has_blob(cache: RepoCache, entry: FileEntry, trusted: Collection[str]) -> bool:
    blob = cache.blob(entry)
    return blob.is_file() and (stamp(entry, blob) in trusted or _is_good(entry, blob))


def _size(path: Path) -> int:
    return os.path.getsize(path) if path.is_file() else 0


def check_room(cache: RepoCache, needed: int) -> None:
    free = shutil.disk_usage(next(filter(os.path.exists, (cache.folder, *cache.folder.parents)))).free
    if free < needed + _SPARE_BYTES:
        raise _no_room(
            cache,
            f"{cache.repo} needs {format_size(needed)} of disk and {format_size(_SPARE_BYTES)} to spare, "
            f"but {format_size(free)} is free",
        )


def _no_room(cache: RepoCache, message: str) -> Refusal:
    return refuse(
        "disk-full",
        f"{message} in {cache.folder.parent}",
        "Free some space (`hf cache ls` shows the cached models), or put HF_HOME on a larger disk. "
        "What has been downloaded is kept.",
    )
