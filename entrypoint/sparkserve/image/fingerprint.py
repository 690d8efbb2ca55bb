"""What an image is made of, as a short name. Host and build compute it alike. Standard library only."""

import hashlib
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkserve.base.files import read_text
from sparkserve.base.paths import PACKAGE, plugin_folders, project_root

STEPS = "entrypoint/sparkserve/image/steps/"


@dataclass(frozen=True)
class Fingerprint:
    engine: str
    """Base, lock and the steps that install it. While this stays, no wheel is installed again."""
    kernels: str
    """The engine and the mods. Compile caches are kept under it."""
    project: str
    """The entrypoint and the Dockerfile."""

    def __str__(self) -> str:
        return f"{self.kernels}-{self.project}"


def _folder_files(folder: Path, prefix: str) -> dict[str, Path]:
    files = {}
    for path in folder.rglob("*"):
        parts = path.relative_to(folder).parts
        if path.is_file() and not any(p in ("__pycache__", "_project") or p.startswith(".") for p in parts):
            files["/".join((prefix, *parts))] = path
    return files


def project_files(lock: Path | None = None) -> dict[str, Path]:
    """What the image holds under /opt/sparkserve, by its name there. `.dockerignore` admits the same.

    Recipes are not among them: the launcher sends a plan, and plain Compose mounts the checkout.
    """
    root = project_root()
    return {
        "Dockerfile": root / "Dockerfile",
        "wheels.lock": lock or root / "wheels.lock",
        "mods/pyproject.toml": root / "mods" / "pyproject.toml",
        **ChainMap(*(_folder_files(folder, "mods/sparkserve_mods") for folder in plugin_folders())),
        **_folder_files(PACKAGE, "entrypoint/sparkserve"),
    }


def _digest(parts: Iterable[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def _words(text: bytes) -> bytes:
    return b" ".join(re.sub(rb"(?m)(^|\s)#.*", b"", text.removeprefix(b"\xef\xbb\xbf")).split())


def lock_digest(lock: Path) -> str:
    """Hash what the lock pins. Comments, spacing and line ends do not count."""
    return hashlib.sha256(_words(read_text(lock, limit=2**23).encode())).hexdigest()


def _contents(files: Mapping[str, Path], names: Iterable[str]) -> Iterable[str | bytes]:
    for name in sorted(names):
        yield name
        yield files[name].read_bytes()


def _engine_stages(dockerfile: Path, target: str) -> bytes:
    stages = re.split(rb"(?m)^(?=FROM )", dockerfile.read_bytes())
    names = (f"AS {target}-system".encode(), f"AS {target}-engine".encode())
    return b"\n".join(_words(stage) for stage in stages if any(name in stage for name in names))


def fingerprint(target: str, base_id: str, files: Mapping[str, Path]) -> Fingerprint:
    steps = [name for name in files if name.startswith(STEPS)]
    if target != "spark":
        steps = [name for name in steps if not name.startswith(f"{STEPS}spark_")]
    mods = {name for name in files if name.startswith("mods/")}
    stages = _engine_stages(files["Dockerfile"], target)
    engine = _digest([target, base_id, lock_digest(files["wheels.lock"]), stages, *_contents(files, steps)])
    return Fingerprint(
        engine=engine[:12],
        kernels=_digest([engine, *_contents(files, mods)])[:12],
        project=_digest(_contents(files, files.keys() - mods - {"wheels.lock"}))[:8],
    )
