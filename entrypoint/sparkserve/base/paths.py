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
    """The wheelhouse and native mode's environments go under this folder."""
    if chosen := os.environ.get("SPARKSERVE_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkserve"


def state_root() -> Path:
    """Each recipe's state and boot logs. Containers write here, so it stands apart from the cache."""
    if chosen := os.environ.get("SPARKSERVE_STATE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sparkserve-state"


def working_folder() -> Path:
    """Where `.env` and the user's own `recipes/` are: the checkout, or the current folder once installed."""
    return Path.cwd() if project_root().is_relative_to(PACKAGE) else project_root()
