"""Which image runs. The state is three Docker tags beside the fingerprinted ones.

`latest` is the last one used, `previous` is the way back, and `chosen` holds an image in place.
"""

import json
import re
from typing import Any

from sparkserve.base.findings import refuse
from sparkserve.image import docker

FINGERPRINT_LABEL = "sparkserve.fingerprint"
ENGINE_LABEL = "sparkserve.engine"
LOCK_LABEL = "sparkserve.lock"
TARGET_NAMES = ("spark", "demo")

_BUILD_INFO = "/opt/venv/sparkserve-stamp.json"


def repository(target: str) -> str:
    return f"sparkserve-{target}"


def expand(name: str | None) -> str:
    """Return the image that a short name means.

    `spark` and `demo` stand for their latest image, and no name for whichever of them exists.
    """
    if name and name not in TARGET_NAMES:
        return name
    targets = [name] if name else TARGET_NAMES
    names = [f"{repository(target)}:{tag}" for target in targets for tag in ("latest", "compose")]
    return next((name for name in names if docker.inspect("image", name)), names[0])


def require_image(image: str) -> dict[str, Any]:
    details = docker.inspect("image", image)
    if details is None:
        fix = "`docker images` lists them; `sparkserve image build` makes ours."
        raise refuse("image-missing", f"there is no image named {image!r}", fix)
    return details


def is_fingerprinted(tag: str) -> bool:
    return re.search(r":[0-9a-f]{12}-[0-9a-f]{8}$", tag) is not None


def _same_engine(one: str, other: str) -> bool:
    return one.partition("-")[0] == other.partition("-")[0]


def _lasting_name(tag: str, details: dict[str, Any]) -> str:
    candidates = sorted(
        details["RepoTags"], key=lambda name: not name.startswith(tag.partition(":")[0] + ":")
    )
    return next(filter(is_fingerprinted, candidates), tag)


def lasting_name(tag: str) -> str | None:
    """The image's fingerprinted tag, which never moves, where it has one."""
    details = docker.inspect("image", tag)
    return _lasting_name(tag, details) if details else None


def _fingerprint(tag: str) -> str | None:
    name = lasting_name(tag)
    return name and name.rpartition(":")[2]


def chosen(name: str) -> str | None:
    return lasting_name(f"{name}:chosen")


def make_latest(tag: str) -> None:
    """Tag an image as the latest.

    Editing the entrypoint never pushes the image of an earlier lock, base or mod out of `previous`.
    """
    name, _, new = tag.rpartition(":")
    latest = _fingerprint(f"{name}:latest")
    if new == latest:
        return
    if latest is not None:
        previous = _fingerprint(f"{name}:previous")
        if previous is None or not _same_engine(new, latest) or _same_engine(previous, latest):
            docker.run("tag", f"{name}:latest", f"{name}:previous")
    docker.run("tag", tag, f"{name}:latest")


def keep_composed(name: str) -> str | None:
    """Give the image that Compose built its fingerprinted tag, as Compose moves its own at each build."""
    composed = docker.inspect("image", f"{name}:compose")
    if composed is None:
        return None
    build_info = docker.run(*docker.LOOK_INSIDE, "--entrypoint=cat", composed["Id"], _BUILD_INFO)
    tag = f"{name}:{json.loads(build_info)['fingerprint']}"
    if docker.inspect("image", tag) is None:
        docker.run("tag", composed["Id"], tag)
    latest = docker.inspect("image", f"{name}:latest")
    if latest is None or latest["Created"] < composed["Created"]:
        make_latest(tag)
    return tag


def use(image: str) -> str:
    """Run `image` from now on, whatever the project's files say."""
    details = require_image(image)
    tag = _lasting_name(image, details)
    if not is_fingerprinted(tag):
        fix = "Rescue it with `sparkserve lock freeze`, then build from that lock."
        raise refuse("image-foreign", f"{image} was not made by `sparkserve image build`", fix)
    name = tag.rpartition(":")[0]
    latest = docker.inspect("image", f"{name}:latest")
    docker.run("tag", details["Id"], f"{name}:chosen")
    if latest and latest["Id"] != details["Id"]:
        docker.run("tag", latest["Id"], f"{name}:previous")
    docker.run("tag", details["Id"], f"{name}:latest")
    return tag


def roll_back(name: str, lock_digest: str) -> str:
    """Choose an earlier image to run.

    That is the last one while the project's lock has not been built, and after that the one before.
    """
    latest = docker.inspect("image", f"{name}:latest")
    if latest and docker.labels(latest).get(LOCK_LABEL) != lock_digest and not chosen(name):
        return use(f"{name}:latest")
    if docker.inspect("image", f"{name}:previous") is None:
        fix = f"`docker images {name}` lists what there is, and `sparkserve image use TAG` picks one."
        raise refuse("no-previous-image", f"{name} has no previous image", fix)
    return use(f"{name}:previous")


def release(name: str) -> None:
    if chosen(name):
        docker.run("image", "rm", "--no-prune", "--force", f"{name}:chosen")
