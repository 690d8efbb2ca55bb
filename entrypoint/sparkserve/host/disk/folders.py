"""What lies in sparkserve's own folders: venvs and their compile caches, wheels, and each recipe's files."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import psutil
from packaging.utils import canonicalize_name

from sparkserve.base.files import is_held
from sparkserve.base.paths import cache_root, project_root, state_root
from sparkserve.host.cluster.members import read_cluster_record
from sparkserve.host.disk.images import Image
from sparkserve.host.disk.item import Item, Kind, folder_size, needs_of
from sparkserve.host.disk.users import User
from sparkserve.host.history import history_file
from sparkserve.image import docker, tags
from sparkserve.image.fingerprint import lock_digest
from sparkserve.lock.indexes import is_wheel_of
from sparkserve.lock.lockfile import FROZEN_TAG, load_lock
from sparkserve.lock.wheelhouse import default_wheelhouse

_NATIVE = "native-"
_LOCK_IN_IMAGE = "/opt/sparkserve/wheels.lock"


def _folder_item(kind: Kind, folder: Path, recipes: frozenset[str], spared: str | None) -> Item:
    return Item(
        kind,
        str(folder),
        folder_size(folder),
        folder.stat().st_mtime,
        partial(shutil.rmtree, folder),
        recipes,
        spared,
    )


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.is_dir() and not path.is_symlink())


def native_items(users: Collection[User]) -> Iterator[Item]:
    """List the venvs, and the compile caches of native mode."""
    current = lock_digest(project_root() / "wheels.lock")[:12]
    programs = [each.info["cmdline"][0] for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"]]
    venvs = {}
    for venv in _subfolders(cache_root() / "venvs") + sorted(
        cache_root().glob("tool-eval-bench/*-cpython-*[0-9]")
    ):
        recipes = frozenset(
            user.name
            for user in users
            if any(stored.venv == venv for stored in user.launches)
            or (user.record and user.record.fingerprint == _NATIVE + venv.name)
        )
        reasons = {
            "a process runs from it": any(program.startswith(f"{venv}/") for program in programs),
            "it is being installed": is_held(venv.with_name(f"{venv.name}.lock")),
            "it is the current lock's": venv.name.startswith(current),
        }
        venvs[_NATIVE + venv.name] = _folder_item(
            "venv", venv, recipes, next(filter(reasons.get, reasons), None)
        )
    for folder in _subfolders(cache_root() / "compile"):
        owners = needs_of([venvs[folder.name]] if folder.name in venvs else [])
        if not folder.name.startswith(_NATIVE):
            owners = frozenset(), "its engine was installed by other means"
        yield _folder_item("compile cache", folder, *owners)
    yield from venvs.values()


def wheel_items(users: Collection[User], images: Sequence[Image]) -> Iterator[Item]:
    """List the wheelhouse in groups, by who needs each wheel."""
    files = sorted(path for path in default_wheelhouse().glob("*.whl") if path.is_file())
    if not files:
        return
    lock = project_root() / "wheels.lock"
    of_lock = [(pin.name, pin.version) for pin in load_lock(lock).pins]
    of_images = _older_locks(images, lock_digest(lock))
    of_recipes = {
        user.name: [
            (canonicalize_name(wheel.name), wheel.version)
            for recipe, _ in user.forms()
            for wheel in recipe.wheels
        ]
        for user in users
    }
    groups: dict[tuple[str, frozenset[str], str | None], list[Path]] = defaultdict(list)
    for file in files:

        def among(pins: Sequence[tuple[str, str]], name: str = file.name) -> bool:
            return any(is_wheel_of(name, *pin) for pin in pins)

        if among(of_lock):
            groups["of wheels.lock", frozenset(), "they rebuild the image without a network"].append(file)
        elif FROZEN_TAG in file.name:
            groups["from `lock freeze`", frozenset(), "no index has them"].append(file)
        else:
            recipes, spared = needs_of(item for pins, items in of_images if among(pins) for item in items)
            recipes |= {name for name, pins in of_recipes.items() if among(pins)}
            groups[
                "of earlier locks or of recipes" if recipes or spared else "that no lock here names",
                recipes,
                spared,
            ].append(file)
    for (title, recipes, spared), group in groups.items():
        size, changed_at = sum(f.stat().st_size for f in group), max(f.stat().st_mtime for f in group)
        yield Item(
            "wheels", f"{len(group)} {title}", size, changed_at, partial(_unlink, group), recipes, spared
        )


def _older_locks(images: Sequence[Image], current: str) -> list[tuple[list[tuple[str, str]], list[Item]]]:
    """Return the pins of each other lock that a needed image was built from, with those images."""
    by_lock: dict[str, list[Image]] = defaultdict(list)
    for image in images:
        if (image.item.spared or image.item.recipes) and image.labels.get(
            tags.LOCK_LABEL, current
        ) != current:
            by_lock[image.labels[tags.LOCK_LABEL]].append(image)
    found = []
    for built in by_lock.values():
        with tempfile.NamedTemporaryFile("w", suffix=".lock") as copy:
            copy.write(
                docker.run(*docker.LOOK_INSIDE, "--entrypoint=cat", built[0].details["Id"], _LOCK_IN_IMAGE)
            )
            copy.flush()
            pins = [(pin.name, pin.version) for pin in load_lock(Path(copy.name)).pins]
        found.append((pins, [image.item for image in built]))
    return found


def _unlink(files: Sequence[Path]) -> None:
    for file in files:
        file.unlink()


def recipe_items(users: Collection[User], hf_home: Path) -> Iterator[Item]:
    """List each recipe's logs and earlier launches, and the folders that its own image keeps."""
    for user in users:
        recipes, state, launches = frozenset([user.name]), state_root() / user.name, history_file(user.name)
        if (kept := hf_home / "sparkserve" / user.name).is_dir():
            yield _folder_item("files", kept, recipes, "its image wrote them, and they may be weights")
        if state.is_dir() or launches.exists():
            changed_at = (state if state.is_dir() else launches).stat().st_mtime
            name, remove = f"the logs and launches of {user.name}", partial(_forget, state, launches)
            yield Item("files", name, folder_size(state), changed_at, remove, recipes, _unstopped(user.name))


def _unstopped(name: str) -> str | None:
    cluster = read_cluster_record(name)
    return "they say where its workers may still run" if cluster and cluster.unstopped else None


def _forget(state: Path, launches: Path) -> None:
    launches.unlink(missing_ok=True)
    if state.is_dir():
        shutil.rmtree(state)
