"""Where the project's own files and the user's sparkserve data live."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def project_root() -> Path:
    """The folder with `compose.yaml`, `Dockerfile`, `wheels.lock`, `recipes/` and `mods/`.

    That is the checkout, or the copy of those files that an installed wheel carries.
    """
    bundled = PACKAGE / "_project"
    return bundled if bundled.is_dir() else PACKAGE.parent.parent


def cache_root() -> Path:
    """The wheelhouse, native environments and boot logs go under this folder."""
    if chosen := os.environ.get("SPARKSERVE_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkserve"
