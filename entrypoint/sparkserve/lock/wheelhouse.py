"""The local folder of wheels. A file gets a wheel's name only once its hash is known to be the lock's."""

import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import requests

from sparkserve.base.console import Advance, byte_progress, say
from sparkserve.base.entries import hide_logins
from sparkserve.base.files import exclusive, link_or_copy, replacing, require_space, sha256_of
from sparkserve.base.findings import Finding, Refusal, error
from sparkserve.base.paths import cache_root
from sparkserve.lock.indexes import SourceError, Sources, Wheel, is_wheel_of, wheels_in
from sparkserve.lock.lockfile import FROZEN_TAG, Lock, Pin
from sparkserve.lock.targets import Target

_PARALLEL = 6
_ATTEMPTS = 4
_BLOCK = 2**16


@dataclass(frozen=True)
class Fetched:
    wheels: list[Path]
    added: int


def default_wheelhouse() -> Path:
    return cache_root() / "wheelhouse"


def locked_wheels(pin: Pin, target: Target, wheels: Sequence[Wheel]) -> list[Wheel]:
    """Return, best first, the wheels that fit the target and whose hash is the lock's or is not known yet."""
    order = target.fitting({wheel.name for wheel in wheels})
    possible = [wheel for wheel in wheels if wheel.name in order and wheel.sha256 in (None, *pin.hashes)]
    return sorted(possible, key=lambda wheel: order.index(wheel.name))


def stored_wheels(pin: Pin, target: Target, stored: Sequence[Wheel]) -> list[Path]:
    """The files that are named like this pin's wheel, unverified."""
    stem = pin.name.partition("-")[0]
    mine = [
        w for w in stored if w.name.lower().startswith(stem) and is_wheel_of(w.name, pin.name, pin.version)
    ]
    return [Path(wheel.location) for wheel in locked_wheels(pin, target, mine)]


def _wheel_name(pin: Pin, target: Target) -> str:
    noted = target.fitting(name for name in pin.wheel_names if is_wheel_of(name, pin.name, pin.version))
    return noted[0] if noted else f"the wheel of {pin} for {target}"


def _unavailable(pin: Pin, target: Target, folder: Path, cause: str) -> Finding:
    return error(
        "wheel-unavailable",
        f"cannot get {_wheel_name(pin, target)}: {cause}",
        f"Copy that file into {folder}, pass its folder to `sparkserve lock fetch --find-links FOLDER`, set "
        "PIP_EXTRA_INDEX_URL to an index that has it, or `sparkserve image import` another machine's "
        f"wheelhouse. To move on to another version instead: `sparkserve lock update {pin.name}`.",
    )


def _altered(path: Path) -> Finding:
    return error(
        "wheel-corrupt",
        f"{path.name} in {path.parent} is not the file that the lock names: its sha256 is {sha256_of(path)}",
        "It is damaged, or another build of that version. Move it away, or run "
        "`sparkserve lock fetch --repair`, which sets it aside and fetches the locked file.",
    )


class _Downloads:
    def __init__(self, folder: Path, sources: Sources, advance: Advance) -> None:
        self.folder, self.sources, self.advance = folder, sources, advance
        self.cancelled = threading.Event()

    def _continue(self, url: str, partial: Path) -> None:
        """Append the rest of the file, or start again where the server cannot resume."""
        have = partial.stat().st_size
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
        with self.sources.get(url, headers) as response:
            if response.status_code == 416:
                return
            if response.status_code not in (200, 206):
                raise SourceError(
                    f"{hide_logins(url.partition('?')[0])} answered HTTP {response.status_code}"
                )
            resumed = re.match(rf"bytes {have}-", response.headers.get("content-range", ""))
            self.advance(0 if resumed else -have)
            with partial.open("ab" if resumed else "wb", buffering=0) as file:
                for block in response.iter_content(_BLOCK):
                    if self.cancelled.is_set():
                        raise SourceError("interrupted")
                    file.write(block)
                    self.advance(len(block))

    def _download(self, url: str, wheel: Wheel, pin: Pin) -> None:
        partial = self.folder / f"{wheel.name}.part"
        partial.touch()
        self.advance(partial.stat().st_size)
        failures = 0
        while failures < _ATTEMPTS:
            had = partial.stat().st_size
            try:
                self._continue(url, partial)
            except requests.RequestException:
                failures += partial.stat().st_size <= had
                continue
            if (digest := sha256_of(partial)) in pin.hashes:
                partial.replace(self.folder / wheel.name)
                return
            self.advance(-partial.stat().st_size)
            if not had:
                partial.unlink()
                raise SourceError(f"the index sent other bytes under that name (sha256 {digest})")
            partial.write_bytes(b"")
            failures += 1
        raise SourceError("the connection keeps breaking; running this again resumes the download")

    def _copy(self, source: Path, pin: Pin) -> None:
        with replacing(self.folder / source.name) as scratch:
            link_or_copy(source, scratch)
            if (digest := sha256_of(scratch)) not in pin.hashes:
                raise SourceError(f"{source} has other bytes (sha256 {digest})")
        self.advance(source.stat().st_size)

    def fetch(self, pin: Pin, candidates: Sequence[Wheel]) -> Path | str:
        """The first candidate that proves to be the locked file, or why none did."""
        causes = []
        for wheel in candidates:
            try:
                if (self.folder / wheel.name).exists():
                    raise SourceError(f"{self.folder} has other bytes under the name {wheel.name}")
                if isinstance(wheel.location, Path):
                    self._copy(wheel.location, pin)
                else:
                    self._download(wheel.location, wheel, pin)
            except SourceError as problem:
                causes.append(str(problem))
            else:
                return self.folder / wheel.name
        return "; ".join(causes)


def _candidates(pin: Pin, target: Target, sources: Sources) -> list[Wheel] | str:
    wheels, problems = sources.find(pin.name, pin.version)
    if candidates := locked_wheels(pin, target, wheels):
        return sorted(candidates, key=lambda wheel: wheel.name not in pin.wheel_names)
    if problems:
        return "; ".join(problems)
    if target.fitting(wheel.name for wheel in wheels):
        return f"{sources.describe()} now has other bytes for that version"
    return f"it is not in {sources.describe()}"


def _fetch_missing(
    pins: Sequence[Pin], target: Target, folder: Path, sources: Sources
) -> list[Path | Finding]:
    with ThreadPoolExecutor(_PARALLEL) as pool:
        found = dict(zip(pins, pool.map(lambda pin: _candidates(pin, target, sources), pins), strict=True))
        results: dict[Pin, Path | str] = {pin: why for pin, why in found.items() if isinstance(why, str)}
        jobs = {pin: wheels for pin, wheels in found.items() if not isinstance(wheels, str)}
        sizes = {pin: wheels[0].size or 0 for pin, wheels in jobs.items()}
        begun = sum(path.stat().st_size for path in folder.glob("*.whl.part"))
        require_space(folder, sum(sizes.values()) - begun, "fetching the wheels")
        if jobs:
            total = sum(sizes.values()) if all(sizes.values()) else None
            with byte_progress(f"Fetching {len(jobs)} wheels for {target}", total) as advance:
                downloads = _Downloads(folder, sources, advance)
                order = sorted(jobs, key=sizes.__getitem__, reverse=True)
                try:
                    results |= zip(
                        order, pool.map(lambda pin: downloads.fetch(pin, jobs[pin]), order), strict=True
                    )
                finally:
                    downloads.cancelled.set()
    return [_unavailable(pin, target, folder, r) if isinstance(r, str) else r for pin, r in results.items()]


def _stored(pin: Pin, target: Target, stored: Sequence[Wheel], repair: bool) -> Path | Finding | None:
    paths = stored_wheels(pin, target, stored)
    if good := next((path for path in paths if sha256_of(path) in pin.hashes), None):
        return good
    # Another lock's wheel of this version, under another name, is in nobody's way.
    names = pin.wheel_names or [path.name for path in paths if FROZEN_TAG not in path.name]
    suspects = [path for path in paths if path.name in names]
    if suspects and not repair:
        return _altered(suspects[0])
    for path in suspects:
        aside = path.rename(path.with_name(f"{path.name}.{sha256_of(path)[:12]}.replaced"))
        say(f"Set {path.name} aside as {aside.name}.")
    return None


def fetch(lock: Lock, target: Target, folder: Path, sources: Sources, repair: bool = False) -> Fetched:
    """Have every wheel of the lock in `folder`, verified. A full wheelhouse opens no connection."""
    if target not in lock.targets:
        message = f"{lock.path.name} is for {', '.join(map(str, lock.targets))}, not for {target}"
        raise Refusal(error("lock-other-target", message, "Use a base image with that processor and Python."))
    pins = lock.pins_for(target)
    with exclusive(folder / ".lock", "filling the wheelhouse"):
        stored = wheels_in(folder)
        if stored:
            say(f"Checking the wheels in {folder}...")
        with ThreadPoolExecutor(_PARALLEL) as pool:
            present = list(pool.map(lambda pin: _stored(pin, target, stored, repair), pins))
        missing = [pin for pin, state in zip(pins, present, strict=True) if state is None]
        results = [*present, *(_fetch_missing(missing, target, folder, sources) if missing else ())]
    if findings := [result for result in results if isinstance(result, Finding)]:
        raise Refusal(*findings)
    return Fetched([result for result in results if isinstance(result, Path)], len(missing))
