"""What a worker holds of a file set. The stamps are the weights cache's own, so no file is hashed twice."""

import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sparkserve.base.findings import Finding, error
from sparkserve.host.cluster.ssh import Node, section, sections
from sparkserve.host.cluster.sync.files import FileSet, Item
from sparkserve.weights.cache import RepoCache
from sparkserve.weights.files import name_some

_LOOK = 'look() { if [ -f "$1" ]; then stat -L -c \'%s %.9Y %.9Z\' -- "$1"; else echo -; fi; }'


@dataclass(frozen=True)
class File:
    size: int
    stamp: str
    """Its size and the times of its last change, in nanoseconds."""


@dataclass(frozen=True)
class RemoteCopies:
    """The worker's files at an item's three paths."""

    path: File | None
    blob: File | None
    partial: File | None


@dataclass(frozen=True)
class RemoteFiles:
    """What one worker holds of a file set."""

    parcel: FileSet
    """The files that it should hold."""
    holdings: Mapping[Item, RemoteCopies]
    """What it has for each of them."""
    records: Mapping[str, str]
    """The text of each file in the set's `records` folder."""
    stamps: Mapping[str, str]

    def stamp(self, item: Item) -> str | None:
        file = self.holdings[item].path
        return f"{item.version} {file.stamp}" if file else None

    @property
    def unverified(self) -> list[Item]:
        trusted = set(self.stamps.values())
        return [item for item in self.parcel.items if self.stamp(item) not in trusted]

    def candidate(self, item: Item) -> Path | None:
        """A file of the right size, whose hash will tell whether anything must be sent."""
        held = self.holdings[item]
        places = ((item.path, held.path), (item.blob, held.blob))
        return next((path for path, file in places if file and file.size == item.size), None)

    def offset(self, item: Item) -> int:
        """How much an interrupted copy has left."""
        partial = self.holdings[item].partial
        return partial.size if partial and partial.size <= item.size else 0

    @property
    def missing_bytes(self) -> int:
        absent = {item.blob: item for item in self.unverified if not self.candidate(item)}
        return sum(item.size - self.offset(item) for item in absent.values())

    def is_protected(self, item: Item) -> bool:
        file = self.holdings[item].path
        copied = self.stamps.get(item.name, "").partition(" ")[2]
        return self.parcel.users_own and file is not None and file.stamp != copied


def conflict(node: Node, parcel: FileSet, items: list[Item]) -> Finding:
    names = name_some([str(item.path.relative_to(parcel.folder)) for item in items])
    return error(
        "model-path-differs",
        f"{parcel.folder} on {node.address} holds other contents than the head's for {names}",
        "Move those files away there. The next start copies the head's.",
    )


def list_remote_files(node: Node, parcel: FileSet) -> RemoteFiles:
    """Ask a worker which files of a set it has, and which of those it has verified."""
    lines = [
        f"for file in {shlex.quote(str(parcel.records))}/*.json; do",
        """if [ -f "$file" ]; then printf '\\n@@ %s\\n' "${file##*/}"; cat "$file"; fi; done""",
        _LOOK,
        section("files"),
    ]
    for item in parcel.items:
        lines += [f"look {shlex.quote(str(path))}" for path in (item.path, item.blob, item.partial)]
    records = sections(node.run("\n".join(lines)))
    files = iter(map(_file, records.pop("files").splitlines()))
    copies = {item: RemoteCopies(next(files), next(files), next(files)) for item in parcel.items}
    with _mirror(records) as cache:
        return RemoteFiles(parcel, copies, records, cache.verified())


def write_records(node: Node, stock: RemoteFiles) -> None:
    """Record on the worker that its files are verified. They must have been listed after verifying them."""
    file_set, lines = stock.parcel, []
    with _mirror(stock.records) as cache:
        cache.save_verified({item.name: stamp for item in file_set.items if (stamp := stock.stamp(item))})
        if origin := file_set.origin:
            cache.hold(origin.revision, origin.manifest.commit, afresh=True)
            if origin.manifest.listed:
                cache.save_manifest(origin.manifest)
        for file in cache.records.glob("*.json"):
            if (text := file.read_text(encoding="utf-8")) != stock.records.get(file.name):
                name = shlex.quote(file.name)
                lines.append(f"printf %s {shlex.quote(text)} > .new.$$; mv .new.$$ {name}")
    if lines:
        folder = shlex.quote(str(file_set.records))
        node.run("\n".join(["set -e", f"mkdir -p {folder}", f"cd {folder}", *lines]))


@contextmanager
def _mirror(records: Mapping[str, str]) -> Iterator[RepoCache]:
    """A scratch cache with a worker's records, so that the code which owns their format edits them."""
    with tempfile.TemporaryDirectory() as folder:
        cache = RepoCache(Path(folder), "mirror")
        cache.records.mkdir(parents=True)
        for name, text in records.items():
            (cache.records / PurePosixPath(name).name).write_text(text, encoding="utf-8")
        yield cache


def _file(line: str) -> File | None:
    return None if line == "-" else File(int(line.split()[0]), line.replace(".", ""))


# Earlier names.
Stock = RemoteFiles
Holding = RemoteCopies
take_stock = list_remote_files
