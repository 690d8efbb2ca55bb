"""Our images and layers in Docker, and the compile caches on its volume."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from sparkserve.host import layers
from sparkserve.host.compose import COMPILE_VOLUME
from sparkserve.host.disk.item import Item, Kind, needs_of
from sparkserve.host.disk.users import User
from sparkserve.image import docker, tags
from sparkserve.protocol.user import COMPILE_CACHE

REPOSITORIES = (*map(tags.repository, tags.TARGET_NAMES), layers.REPOSITORY)
_ROLES = {
    "chosen": "`image use` chose it",
    "latest": "it is the latest",
    "previous": "`image rollback` goes back to it",
    "compose": "plain Compose runs it",
}
_OF_ANOTHER_IMAGE = "image-"
_KEY = re.compile(f"(?:{_OF_ANOTHER_IMAGE})?[0-9a-f]{{12}}")


@dataclass(frozen=True)
class Image:
    item: Item
    details: dict[str, Any]

    @property
    def labels(self) -> dict[str, str]:
        return docker.labels(self.details)

    def is_built_on(self, other: "Image") -> bool:
        ours, theirs = (each.details["RootFS"].get("Layers", []) for each in (self, other))
        return len(theirs) < len(ours) and ours[: len(theirs)] == theirs


def find_images(users: Collection[User], repositories: Sequence[str] = REPOSITORIES) -> list[Image]:
    """List our images and those that recipes name, each before the ones that it is built on."""
    in_containers = docker.images_in_containers()
    found = {each["Id"]: each for repository in repositories for each in docker.list_images(repository)}
    wanted = {user.name: set(_images_of(user)) for user in users}
    named = {name: docker.inspect("image", name) for name in set().union(*wanted.values())}
    found |= {details["Id"]: details for details in named.values() if details}
    images = []
    for details in found.values():
        names = {name for name, known in named.items() if known and known["Id"] == details["Id"]}
        fingerprint = docker.labels(details).get(tags.FINGERPRINT_LABEL)
        recipes = frozenset(
            user.name
            for user in users
            if wanted[user.name] & names
            or (
                user.record
                and user.record.fingerprint == fingerprint
                and not user.record.recipe.needs_container
            )
        )
        images.append(Image(_item(details, repositories, recipes, details["Id"] in in_containers), details))
    images.sort(key=lambda image: -len(image.details["RootFS"].get("Layers", [])))
    return [replace(image, item=_among(image, images)) for image in images]


def _images_of(user: User) -> Iterator[str]:
    yield from (stored.image for stored in user.launches if stored.image)
    yield from (recipe.image.name for recipe, _ in user.forms() if recipe.image)


def _item(
    details: dict[str, Any], repositories: Sequence[str], recipes: frozenset[str], in_container: bool
) -> Item:
    names = details["RepoTags"] or details["RepoDigests"] or [details["Id"]]
    own = [name for name in names if name.rpartition(":")[0] in repositories]
    versions = [name.rpartition(":")[2] for name in own]
    reasons = [
        *(["sparkserve did not build it"] if not own else []),
        *(["a container has it"] if in_container else []),
        *(why for role, why in _ROLES.items() if role in versions),
        *(f"it is also tagged {name}" for name in names if name not in own),
    ]
    name = min(own or names, key=lambda name: name.rpartition(":")[2] in _ROLES)

    def remove() -> None:
        docker.run("image", "rm", *own)

    made = datetime.fromisoformat(details["Created"]).timestamp() if details.get("Created") else 0
    kind: Kind = "layer" if name.startswith(f"{layers.REPOSITORY}:") else "image"
    return Item(kind, name, details["Size"], made, remove, recipes, next(iter(reasons), None))


def _among(image: Image, images: Sequence[Image]) -> Item:
    """Give an image the needs of those built on it, and take from its size what it is built on."""
    recipes, spared = needs_of(other.item for other in images if other.is_built_on(image))
    beneath = max((other.item.size for other in images if image.is_built_on(other)), default=0)
    item = image.item
    return replace(
        item, size=max(item.size - beneath, 0), recipes=item.recipes | recipes, spared=item.spared or spared
    )


def compile_items(images: Sequence[Image], volume: str = COMPILE_VOLUME) -> Iterator[Item]:
    """List this user's compile caches. Only a container can look into the volume, so it takes an image."""
    ours = [image for image in images if tags.FINGERPRINT_LABEL in image.labels or image.item.kind == "layer"]
    if not ours or docker.attempt("volume", "inspect", volume)[0]:
        return
    viewer = max(ours, key=lambda image: bool(image.item.spared)).details["Id"]
    inside = (*docker.LOOK_INSIDE, f"--volume={volume}:{COMPILE_CACHE}", "--entrypoint=sh", viewer, "-c")
    folder = COMPILE_CACHE / str(os.getuid())
    listing = '[ -d "$0" ] || exit 0; cd "$0" && du --bytes --max-depth=1 --time --time-style=+%s .'

    def remove(key: str) -> None:
        docker.run(*inside, 'rm -rf -- "$0"', str(folder / key))

    for line in docker.run(*inside, listing, str(folder)).splitlines():
        size, changed_at, path = line.split("\t", 2)
        if _KEY.fullmatch(key := path.removeprefix("./")):  # the rest is the container's home
            owners = needs_of(image.item for image in images if key in _cache_keys(image))
            yield Item(
                "compile cache",
                f"{volume}/{key}",
                int(size),
                float(changed_at),
                partial(remove, key),
                *owners,
            )


def _cache_keys(image: Image) -> tuple[str, str]:
    fingerprint = image.labels.get(tags.FINGERPRINT_LABEL, "")
    return fingerprint.partition("-")[0], _OF_ANOTHER_IMAGE + image.details["Id"].removeprefix("sha256:")[:12]
