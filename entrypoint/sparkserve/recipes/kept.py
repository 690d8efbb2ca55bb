"""The values that a user keeps for one recipe: `settings/NAME.env` in the home, stronger than `.env`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from io import StringIO
from pathlib import Path

from dotenv.parser import parse_stream

from sparkserve.base.entries import NAME, Entry, clip
from sparkserve.base.files import exclusive, read_text, write_atomically
from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.base.paths import home_folder, run_command
from sparkserve.settings.envfile import parse_env, read_env_file
from sparkserve.settings.rules import HOST_VARIABLES

_FOLDER = "settings"
_OF_THE_MACHINE = HOST_VARIABLES | {"RECIPE"}


def kept_file(recipe: str, folder: Path | None = None) -> Path:
    """`recipe` is a name, as `recipe_name` gives it, and `folder` the working folder."""
    return home_folder(folder) / _FOLDER / f"{recipe}.env"


def read_kept(recipe: str, folder: Path | None = None) -> tuple[list[Entry], list[Finding]]:
    path = kept_file(recipe, folder)
    if not os.path.lexists(path):
        return [], []
    try:
        entries, findings = read_env_file(
            path, f"{_FOLDER}/{path.name}" if path.parents[1] == folder else None
        )
    except Refusal as refusal:
        return [], list(refusal.findings)
    findings += [_not_of_a_recipe(str(entry)) for entry in entries if entry.name in _OF_THE_MACHINE]
    return [entry for entry in entries if entry.name not in _OF_THE_MACHINE], findings


def check_kept_under_compose(kept: Iterable[Entry], inherited: Mapping[str, str]) -> Iterator[Finding]:
    """Refuse a kept MODEL_PATH that plain Compose, which reads only `.env`, has not mounted."""
    for entry in kept:
        if entry.name == "MODEL_PATH" and inherited.get(entry.name) != entry.value:
            message = f"plain Compose cannot mount {entry}"
            yield error("env-conflict", message, f"Put that line in .env too, or start with {run_command()}.")


def keep_values(recipe: str, values: Mapping[str, str | None], folder: Path | None = None) -> Path:
    """Keep these values for one recipe, all or none, and return their file. None forgets a value.

    The file's other lines stay. Whether the recipe accepts the values is for the caller's plan to say.
    """
    lines = {name: "" if value is None else _line(name, value) for name, value in values.items()}
    path = kept_file(recipe, folder)
    with exclusive(path.with_name(".lock"), "changing a recipe's settings"):
        old = read_text(path) if path.exists() else ""
        parts = []
        for binding in parse_stream(StringIO(old)):
            source = binding.original.string
            if binding.key and binding.key in values:  # the blank lines above a line are part of it
                parts.append(source.removesuffix(source.lstrip()).rstrip(" \t") + lines.pop(binding.key, ""))
            else:
                parts.append(source if source.endswith("\n") else f"{source}\n")
        if (text := "".join([*parts, *lines.values()])).strip():
            write_atomically(path.resolve(), text, mode=0o600)  # keys go in it too
        else:
            path.unlink(missing_ok=True)
    return path


def _line(name: str, value: str) -> str:
    """The line that reads back as exactly this value."""
    if not NAME.fullmatch(name):
        raise refuse("bad-setting", f"{clip(name)!r} is not a setting's name", "Use letters, digits and _.")
    if name in _OF_THE_MACHINE:
        raise Refusal(_not_of_a_recipe(name))
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    for written in (value, f"'{value}'", f'"{escaped}"'):
        entries, findings = parse_env(line := f"{name}={written}\n", "the value")
        if value.isprintable() and not findings and [entry.value for entry in entries] == [value]:
            return line
    message = f"the value of {name} cannot be written on one line of a settings file"
    raise Refusal(*findings or [error("bad-setting", message, "Put it in the recipe itself.")])


def _not_of_a_recipe(what: str) -> Finding:
    return error("bad-setting", f"{what} cannot be kept for one recipe", "Set it for all of them, in .env.")
