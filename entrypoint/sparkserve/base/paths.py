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


def is_installed() -> bool:
    """Whether this is an installed wheel, and not a checkout."""
    return project_root().is_relative_to(PACKAGE)


def working_folder() -> Path:
    """The first place for `.env` and `recipes/`: the checkout, or the current folder once installed."""
    return Path.cwd() if is_installed() else project_root()


def home_folder(working: Path | None = None) -> Path:
    """Where the user's recipes, mods, sources and settings are kept, whatever the current folder is.

    A checkout is its own home, so that plain Compose sees them too.
    """
    if chosen := os.environ.get("SPARKSERVE_CONFIG"):
        return Path(chosen).expanduser().absolute()
    if is_installed():
        return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "sparkserve"
    return working or project_root()


def env_file_in(working: Path) -> Path:
    """The `.env` in force: that of the working folder if it has one, or else that of the home."""
    return (working if os.path.lexists(working / ".env") else home_folder(working)) / ".env"


def shipped(name: str) -> str:
    """How a message names one of the project's own files, so that the user can open it."""
    return str(project_root() / name) if is_installed() else name


def run_command() -> str:
    """What the user types to start a recipe."""
    return "sparkserve run" if is_installed() else "./run-recipe.sh"


def plugin_folders() -> list[Path]:
    """The folders whose packages make up `sparkserve_mods`: ours, and then the user's."""
    return [root / "mods" / "sparkserve_mods" for root in dict.fromkeys((project_root(), home_folder()))]
