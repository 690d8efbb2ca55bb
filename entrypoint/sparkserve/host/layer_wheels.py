"""The wheels of a layer, verified by hash and kept in the wheelhouse."""

import zipfile
from collections.abc import Iterable, Sequence
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sparkserve.base.findings import refuse
from sparkserve.base.paths import project_root
from sparkserve.lock.indexes import sources_for
from sparkserve.lock.lockfile import Lock, Pin, load_lock
from sparkserve.lock.targets import Target
from sparkserve.lock.wheelhouse import default_wheelhouse, fetch
from sparkserve.recipes.schema import Wheel

# What `plan` and `container` import. A test holds this list to their code.
ENTRYPOINT_NEEDS = (
    *("httpx2", "huggingface-hub", "jinja2", "packaging", "psutil"),
    *("pydantic", "pydantic-settings", "python-dotenv", "pyyaml", "urllib3"),
)


def for_recipe(wheels: Sequence[Wheel], target: Target) -> list[Path]:
    return _fetch((Pin(canonicalize_name(w.name), w.version, tuple(w.sha256)) for w in wheels), target)


def for_entrypoint(target: Target) -> list[Path]:
    """The lock's versions of our libraries, and of all that they require."""
    pins = {pin.name: pin for pin in load_lock(project_root() / "wheels.lock").pins_for(target)}
    wheels: list[Path] = []
    done: set[str] = set()
    wanted = set(ENTRYPOINT_NEEDS)
    while wanted:
        if missing := sorted(wanted - pins.keys()):
            message = f"wheels.lock lacks {', '.join(missing)}, which the entrypoint needs on {target}"
            raise refuse("lock-incomplete", message, "Restore wheels.in, and run `sparkserve lock update`.")
        fetched = _fetch((pins[name] for name in sorted(wanted)), target)
        wheels += fetched
        done |= wanted
        wanted = {name for wheel in fetched for name in _requirements(wheel, target)} - done
    return wheels


def _fetch(pins: Iterable[Pin], target: Target) -> list[Path]:
    path = project_root() / "wheels.lock"
    return fetch(Lock(path, tuple(pins), (target,)), target, default_wheelhouse(), sources_for(path)).wheels


def _requirements(wheel: Path, target: Target) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        info = next(entry for entry in zipfile.Path(archive).iterdir() if entry.name.endswith(".dist-info"))
        listed = list(map(Requirement, PathDistribution(info).requires or ()))
    environment = target.environment() | {"extra": ""}
    return [
        canonicalize_name(each.name)
        for each in listed
        if not each.marker or each.marker.evaluate(environment)
    ]
