"""Which image runs. The state is three Docker tags beside the fingerprinted ones. No image is removed.

`latest` is what `docker compose up` starts, `previous` is the way back, and `chosen` holds an image in place.
"""

import re

from sparkserve.image import docker
from sparkserve.plan.findings import refuse

FINGERPRINT_LABEL = "sparkserve.fingerprint"
TARGET_LABEL = "sparkserve.target"


def repository(target: str) -> str:
    return f"sparkserve-{target}"


def is_fingerprinted(tag: str) -> bool:
    return re.search(r":[0-9a-f]{12}-[0-9a-f]{8}$", tag) is not None


def _fingerprint(tag: str) -> str | None:
    """Empty for an image that Compose built, which has no labels."""
    details = docker.inspect("image", tag)
    return docker.labels(details).get(FINGERPRINT_LABEL, "") if details else None


def _same_engine(one: str, other: str) -> bool:
    return one.partition("-")[0] == other.partition("-")[0]


def lasting_name(tag: str) -> str | None:
    """The image's fingerprinted tag, which never moves, where it has one."""
    details = docker.inspect("image", tag)
    return next(filter(is_fingerprinted, details["RepoTags"]), tag) if details else None


def chosen(name: str) -> str | None:
    return lasting_name(f"{name}:chosen")


def make_latest(tag: str) -> None:
    """Editing recipes never pushes the image of an earlier lock, base or mod out of `previous`."""
    name = tag.rpartition(":")[0]
    new, latest = _fingerprint(tag) or "", _fingerprint(f"{name}:latest")
    if new and new == latest:
        return
    if latest is not None:
        previous = _fingerprint(f"{name}:previous")
        if previous is None or not _same_engine(new, latest) or _same_engine(previous, latest):
            docker.run("tag", f"{name}:latest", f"{name}:previous")
    docker.run("tag", tag, f"{name}:latest")


def use(image: str) -> str:
    """Run `image` from now on, whatever the project's files say."""
    details = docker.inspect("image", image)
    if details is None:
        raise refuse("image-missing", f"there is no image named {image!r}", "`docker images` lists them.")
    tag = next(filter(is_fingerprinted, details["RepoTags"]), image)
    if not is_fingerprinted(tag) and not tag.endswith(":previous"):
        fix = "Rescue it with `sparkserve lock freeze`, then build from that lock."
        raise refuse("image-foreign", f"{image} was not made by `sparkserve image build`", fix)
    name = tag.rpartition(":")[0]
    latest = docker.inspect("image", f"{name}:latest")
    docker.run("tag", details["Id"], f"{name}:chosen")
    if latest and latest["Id"] != details["Id"]:
        docker.run("tag", latest["Id"], f"{name}:previous")
    docker.run("tag", details["Id"], f"{name}:latest")
    return tag if is_fingerprinted(tag) else f"{name}:chosen"


def roll_back(name: str) -> str:
    """Doing it twice undoes it."""
    if docker.inspect("image", f"{name}:previous") is None:
        fix = f"`docker images {name}` lists what there is, and `sparkserve image use TAG` picks one."
        raise refuse("no-previous-image", f"{name} has no previous image", fix)
    return use(f"{name}:previous")


def release(name: str) -> None:
    if docker.inspect("image", f"{name}:chosen"):
        docker.run("image", "rm", "--no-prune", "--force", f"{name}:chosen")
