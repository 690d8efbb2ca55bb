"""Compares a snapshot with its manifest, hashing only the files that changed since they were last hashed."""

from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.console import ParallelTransfer, Say, format_size
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.manifest import FileEntry, Manifest

_WORTH_ANNOUNCING = 64 * 2**20


@dataclass
class Survey:
    missing: list[FileEntry] = field(default_factory=list)
    damaged: dict[FileEntry, str] = field(default_factory=dict)
    """What is wrong with each."""
    stamps: dict[str, str] = field(default_factory=dict)
    """Of the files that were hashed just now and found good."""
    withdrawn: set[str] = field(default_factory=set)
    """Stamps of the files that were hashed just now and found bad."""


def stamp(entry: FileEntry, file: Path) -> str:
    """Return a text that changes with every write to the file.

    Unlike the modification time, the change time cannot be set.
    """
    status = file.stat()
    return f"{entry.digest} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def stamp_name(commit: str, entry: FileEntry) -> str:
    return f"{commit}/{entry.path}"


def survey(cache: RepoCache, manifest: Manifest, report: Say, *, rehash: bool = False) -> Survey:
    folder = cache.snapshot(manifest.commit)
    trusted = set() if rehash else set(cache.verified().values())
    result = Survey()
    unhashed: dict[FileEntry, str] = {}
    for entry in manifest.files:
        file = folder / entry.path
        if not file.is_file():
            result.missing.append(entry)
        elif (size := file.stat().st_size) != entry.size:
            state = "is truncated" if size < entry.size else "has grown"
            result.damaged[entry] = f"{state}: it has {size:,} bytes, the Hub's has {entry.size:,}"
        elif entry.digest is not None and (current := stamp(entry, file)) not in trusted:
            unhashed[entry] = current

    total = sum(entry.size for entry in unhashed)
    if total >= _WORTH_ANNOUNCING:
        report(f"Verifying {format_size(total)} of {manifest.repo}.")
    progress = ParallelTransfer(f"Verifying {manifest.repo}", total, report)
    verdicts = progress.run(
        lambda entry: entry.matches(folder / entry.path, progress.advance), list(unhashed)
    )
    for (entry, current), good in zip(unhashed.items(), verdicts, strict=True):
        if good:
            result.stamps[stamp_name(manifest.commit, entry)] = current
        else:
            result.damaged[entry] = f"does not have the Hub's hash {entry.digest}"
            result.withdrawn.add(current)
    return result
