"""Every node must run the head's image: compare them, and copy it where it is missing."""

import json
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sparkserve.base.console import Advance
from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.host.cluster.ssh import Node, section, sections
from sparkserve.image import docker, tags


@dataclass(frozen=True)
class StoredImage:
    tag: str
    id: str
    size: int
    contents: tuple[str, ...]
    """When it was made, and the digests of its layers."""
    containerd: bool
    """Whether containerd stores it. There the ID is the manifest's digest, and elsewhere the config's."""

    @classmethod
    def of(cls, tag: str, details: Mapping[str, Any]) -> "StoredImage":
        contents = (details.get("Created", ""), *(details.get("RootFS") or {}).get("Layers", ()))
        return cls(tag, details["Id"], details.get("Size", 0), contents, bool(details.get("Descriptor")))

    @classmethod
    def here(cls, tag: str) -> "StoredImage":
        return cls.of(tag, tags.require_image(tag))

    def equals(self, other: "StoredImage") -> bool:
        return self.id == other.id or (
            self.containerd != other.containerd and self.contents == other.contents
        )


def script(tag: str) -> str:
    """Write the script that inspects an image on a node. The doctor reports an engine that is down."""
    return f"{section('image')}; docker image inspect -- {shlex.quote(tag)} 2>/dev/null || true"


def parse_image(tag: str, output: Mapping[str, str]) -> StoredImage | None:
    found = json.loads(output["image"] or "[]")
    return StoredImage.of(tag, found[0]) if found else None


def compare(node: Node, ours: StoredImage, theirs: StoredImage) -> Iterator[Finding]:
    if not ours.equals(theirs):
        remove = node.by_hand(f"docker image rm {shlex.quote(ours.tag)}")
        yield error(
            "image-differs",
            f"{ours.tag} is {theirs.id[:19]} on {node.address}, but {ours.id[:19]} on the head",
            f"Stop what uses it there, and run `{remove}`. The next start copies the head's.",
        )


def copy_image(node: Node, image: StoredImage, advance: Advance) -> None:
    """Copy the image to a worker, where `docker load` checks each layer against its digest."""
    name_it = shlex.join(["docker", "tag", image.id, image.tag])
    if node.run(f"if {name_it} 2>/dev/null; then echo tagged; fi"):  # it was there under another name
        advance(image.size)
    else:
        node.feed("docker load --quiet", _saved(image, advance))
    if (arrived := parse_image(image.tag, sections(node.run(script(image.tag))))) is None:
        message = f"{node.address} does not have {image.tag} after loading it"
        raise refuse("copy-failed", message, f"Look at `{node.by_hand('docker system df')}`, then try again.")
    if findings := list(compare(node, image, arrived)):
        raise Refusal(*findings)


def _saved(image: StoredImage, advance: Advance) -> Iterator[bytes]:
    with docker.start("save", image.tag, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as save:
        assert save.stdout
        while block := save.stdout.read(2**20):
            advance(len(block))
            yield block
        errors = save.communicate()[1]
        if save.returncode:
            raise docker.failure("save", errors.decode(errors="replace"))


# Earlier names.
Image = StoredImage
