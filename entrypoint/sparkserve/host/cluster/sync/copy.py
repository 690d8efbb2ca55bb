"""Copy the image and the files that workers lack, to all of them at once."""

import hashlib
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from sparkserve.base.console import Advance, ParallelTransfer, Say, format_size
from sparkserve.base.findings import Finding, Refusal, refuse, warning
from sparkserve.host.cluster.ssh import Node, on_all, on_each, refusals
from sparkserve.host.cluster.sync.files import Item
from sparkserve.host.cluster.sync.image import StoredImage, copy_image
from sparkserve.host.cluster.sync.remote import RemoteFiles, conflict, list_remote_files, write_records
from sparkserve.weights.pagecache import release_file

_BLOCK = 4 * 2**20
_GIT_HASH_LENGTH = 40


@dataclass(frozen=True)
class Delivery:
    """What one worker is to get."""

    node: Node
    image: StoredImage | None
    """None if it has the image."""
    stocks: Sequence[RemoteFiles]
    """What it holds now of each file set."""


@dataclass(frozen=True)
class _Task:
    node: Node
    size: int
    work: Callable[[Advance], None]


def deliver(deliveries: Sequence[Delivery], say: Say) -> None:
    """Copy to each worker what it lacks. What a failure or Ctrl-C leaves is resumed later."""
    for delivery in deliveries:
        _announce(delivery, say)
    # In turns, so that every worker's link is busy from the start.
    turns = zip_longest(*(list(_tasks(delivery, say)) for delivery in deliveries))
    tasks = list(filter(None, chain.from_iterable(turns)))
    progress = ParallelTransfer("Copying to the workers", sum(task.size for task in tasks), say)
    failures: dict[Node, Refusal] = {}

    def attempt(task: _Task) -> None:
        try:
            if task.node not in failures:
                task.work(progress.advance)
        except Refusal as refusal:
            failures.setdefault(task.node, refusal)

    progress.run(attempt, tasks)
    served = [delivery for delivery in deliveries if delivery.node not in failures]
    unrecorded = on_each(partial(_record, say=say), served)
    if findings := refusals([*failures.values(), *unrecorded]):
        raise Refusal(*findings)


def _announce(delivery: Delivery, say: Say) -> None:
    address = delivery.node.address
    if image := delivery.image:
        say(f"Copying {image.tag} ({format_size(image.size)}) to {address}.")
    for remote in delivery.stocks:
        if size := remote.missing_bytes:
            resumed = sum(map(remote.offset, remote.unverified))
            earlier = f", after the {format_size(resumed)} that arrived earlier" if resumed else ""
            say(f"Copying {format_size(size)} of {remote.parcel.label} to {address}{earlier}.")
        if size := sum(item.size for item in remote.unverified if remote.candidate(item)):
            say(f"Verifying {format_size(size)} of {remote.parcel.label} on {address}.")


def _tasks(delivery: Delivery, say: Say) -> Iterator[_Task]:
    node = delivery.node
    if delivery.image:
        yield _Task(node, delivery.image.size, partial(copy_image, node, delivery.image))
    for remote in delivery.stocks:
        twins = defaultdict(list)  # files with equal contents share a blob
        for item in remote.unverified:
            twins[item.blob].append(item)
        for items in sorted(twins.values(), key=lambda items: -items[0].size):
            size = items[0].size - (0 if remote.candidate(items[0]) else remote.offset(items[0]))
            yield _Task(node, size, partial(_supply, node, remote, items, say))


def _supply(node: Node, remote: RemoteFiles, items: list[Item], say: Say, advance: Advance) -> None:
    """Verify or send these items, which all have the same contents."""
    first = items[0]
    digest = first.digest or _sha256(first.source)
    needy, blob_is_good = [], False
    for item in items:
        candidate = remote.candidate(item)
        if candidate and node.run(_hash_command(item, candidate), None).split()[:1] == [digest]:
            if candidate == item.path:
                continue
            blob_is_good = True
        elif remote.is_protected(item):
            raise Refusal(conflict(node, remote.parcel, [item]))
        elif candidate and remote.parcel.origin:
            say(f"{item.path} on {node.address} is damaged, and is copied again.")
        needy.append(item)
    if needy and not blob_is_good:
        _send(node, first, digest, remote.offset(first), _link_commands(needy), advance)
        return
    if needy:
        node.run("; ".join(["set -e", *_link_commands(needy)]))
    advance(first.size)


def _send(node: Node, item: Item, digest: str, offset: int, then: Sequence[str], advance: Advance) -> None:
    """Send a file. The worker hashes what is on its disk, and only then gives the file its name."""
    part, blob = _quote(item.partial), _quote(item.blob)
    for start in (offset, 0):
        steps = [
            "set -e",
            f"mkdir -p {_quote(item.partial.parent)} {_quote(item.blob.parent)}",
            f"cat {'>>' if start else '>'} {part}",
            # A head that is interrupted closes the stream just as one that has finished does.
            f"if [ $(wc -c < {part}) -lt {item.size} ]; then echo short; exit; fi",
            f"found=$({_hash_command(item, item.partial)})",
            f'if [ "${{found%% *}}" != {digest} ]; then rm {part}; echo damaged; exit; fi',
            f"mv -f {part} {blob}",
            *then,
        ]
        if not node.feed("; ".join(steps), _blocks(item.source, start, advance)):
            return
        advance(-item.size)
    raise refuse(
        "copy-corrupt",
        f"{item.source} arrived twice on {node.address} without the hash {digest}",
        "Check the head's copy with `sparkserve download RECIPE`, then that node's disk and memory.",
    )


def _link_commands(items: Sequence[Item]) -> list[str]:
    return [
        f"mkdir -p {_quote(item.path.parent)}; "
        f"ln -sfn {_quote(os.path.relpath(item.blob, item.path.parent))} {_quote(item.path)}"
        for item in items
        if item.path != item.blob
    ]


def _hash_command(item: Item, path: Path) -> str:
    if len(item.digest or "") == _GIT_HASH_LENGTH:
        return f"{{ printf 'blob {item.size}\\000'; cat {_quote(path)}; }} | sha1sum"
    return f"sha256sum < {_quote(path)}"


def _blocks(path: Path, start: int, advance: Advance) -> Iterator[bytes]:
    """Read a file and leave nothing in the page cache, which on a Spark competes with the GPU."""
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while block := file.read(_BLOCK):
            release_file(file.fileno(), file.tell() - len(block), len(block))
            advance(len(block))
            yield block


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    for block in _blocks(path, 0, lambda _: None):
        digest.update(block)
    return digest.hexdigest()


def _record(delivery: Delivery, say: Say) -> None:
    node = delivery.node
    for remote in on_all(
        lambda old: list_remote_files(node, old.parcel) if old.unverified else old, delivery.stocks
    ):
        try:
            write_records(node, remote)
        except Refusal as refusal:
            # Whole weights can be served from a cache that this user may only read.
            if refusal.findings[0].code != "node-failed":
                raise
            say(str(_unrecorded(remote, refusal.findings[0])))


def _unrecorded(remote: RemoteFiles, cause: Finding) -> Finding:
    message = (
        f"the hashes of {remote.parcel.label} cannot be recorded, so each start repeats them: {cause.message}"
    )
    return warning("weights-unrecorded", message, f"Make {remote.parcel.records} writable there.")


def _quote(path: Path | str) -> str:
    return shlex.quote(str(path))
