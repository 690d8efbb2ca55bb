"""The recipes that may need something on this disk: those started here, and the catalogue's."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.findings import Refusal
from sparkserve.base.paths import working_folder
from sparkserve.host import history, native_processes
from sparkserve.host.servers import list_servers
from sparkserve.protocol.record import Record
from sparkserve.recipes.catalogue import catalogue, load_recipe
from sparkserve.recipes.schema import Recipe


@dataclass
class User:
    """One recipe."""

    name: str
    recipe: Recipe | None = None
    """As its file is now, where that is at hand."""
    launches: list[history.StoredLaunch] = field(default_factory=list)
    record: Record | None = None
    """Of its last start, which is all that plain Compose leaves."""
    running: bool = False
    last_used: float | None = None
    """None if it has never been started here."""

    def forms(self) -> Iterator[tuple[Recipe, tuple[str, ...]]]:
        """Yield each form in which it may be started, with its command where that is known."""
        if self.recipe:
            yield self.recipe, ()
        if self.record:
            yield self.record.recipe, self.record.argv
        for stored in self.launches:
            yield stored.launch.recipe, stored.launch.nodes[0].argv


def find_users(more: Mapping[str, Recipe]) -> tuple[dict[str, User], list[Refusal]]:
    """Return the recipes by name, and what could not be read. While there is any such, needs are unknown."""
    users: dict[str, User] = {}
    unread = []

    def user(name: str) -> User:
        return users.setdefault(name, User(name))

    for name, path in catalogue(working_folder()).items():
        try:
            user(name).recipe = load_recipe(path).recipe
        except Refusal as refusal:
            unread.append(refusal)
    for name, recipe in more.items():
        user(name).recipe = recipe
    for path in _history_files():
        try:
            user(path.stem).launches += history.stored_launches(path)
        except Refusal as refusal:
            unread.append(refusal)
        user(path.stem).last_used = max(user(path.stem).last_used or 0, path.stat().st_mtime)
    for server in list_servers():
        found = user(server.name)
        found.record, found.running = server.record, server.running
        found.last_used = max(found.last_used or 0, server.state.status_since if server.state else 0) or None
        if server.findings and server.running:
            unread.append(Refusal(*server.findings))
    for name in native_processes.by_recipe():
        user(name).running = True
    for each in users.values():
        each.last_used = time.time() if each.running else each.last_used
    return users, unread


def _history_files() -> list[Path]:
    """List the histories of every state folder that shares this cache."""
    return sorted(history.history_file("any").parents[1].glob("*/*.json"))
