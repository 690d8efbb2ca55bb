"""List all that sparkserve keeps on this machine, and choose what `rm` and `prune` take."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from sparkserve.base.findings import Finding, Refusal, error, refuse
from sparkserve.host import claim
from sparkserve.host.disk import folders, images
from sparkserve.host.disk.item import Item, Kind
from sparkserve.host.disk.snapshots import weight_items
from sparkserve.host.disk.users import User, find_users
from sparkserve.image import docker
from sparkserve.recipes.schema import Recipe
from sparkserve.weights.source import hf_home, hub_cache


@dataclass(frozen=True)
class Survey:
    items: Sequence[Item]
    """In an order in which they can be removed."""
    users: Mapping[str, User]
    unread: Sequence[Finding]
    """About files that say what a recipe needs."""
    findings: Sequence[Finding]

    def last_use(self, item: Item) -> float | None:
        """Return when one of its recipes last ran. None if none has."""
        return max(filter(None, (self.users[name].last_used for name in item.recipes)), default=None)

    def unneeded(self, older_than: float | None = None) -> list[Item]:
        """Choose what no recipe needs. With `older_than`, also what none has used for that many seconds."""

        def is_old(item: Item) -> bool:
            return (
                older_than is not None and time.time() - (self.last_use(item) or item.changed_at) > older_than
            )

        self._require_certainty()
        return [
            item
            for item in self.items
            if not item.spared and (is_old(item) or not (item.recipes or item.recent))
        ]

    def of_recipe(self, name: str) -> tuple[list[Item], list[Item]]:
        """Return what only this recipe needs, and what it needs that must stay."""
        self._require_certainty()
        if name in self.users and self.users[name].running:
            raise refuse("still-running", f"{name} is running", f"Run `sparkserve stop {name}` first.")
        going, staying = [], []
        for item in self.items:
            if name in item.recipes:
                # A recipe that has never been started here has no claim.
                others = sorted(each for each in item.recipes - {name} if self.users[each].last_used)
                if item.spared or others:
                    staying.append(replace(item, spared=item.spared or f"{', '.join(others)} uses it"))
                else:
                    going.append(item)
        return going, staying

    def _require_certainty(self) -> None:
        if self.unread:
            message = "what some recipe needs is unknown, so nothing is removed"
            raise Refusal(*self.unread, error("needs-unknown", message, "Mend or move the file named above."))
        if starting := claim.starting_recipes():
            fix = "Wait until it answers, or `sparkserve stop` it."
            raise refuse(
                "still-running", f"{', '.join(starting)} is being started, and may need anything here", fix
            )


def take_survey(env: Mapping[str, str], more: Mapping[str, Recipe] | None = None) -> Survey:
    """Look at the disk. `env` says where the weights are. `more` has recipes from outside the catalogue."""
    by_name, unread = find_users(more or {})
    users = by_name.values()
    hubs = {
        hub_cache(env),
        *(hub_cache(stored.launch.host_env) for user in users for stored in user.launches),
    }
    items = [item for hub in sorted({hub.resolve() for hub in hubs}) for item in weight_items(hub, users)]
    no_docker = docker.why_unavailable()
    found = [] if no_docker else images.find_images(users)
    items += [*images.compile_items(found), *(image.item for image in found)]
    items += [
        *folders.native_items(users),
        *folders.wheel_items(users, found),
        *folders.recipe_items(users, hf_home(env)),
    ]
    # An image keeps its place among the images: it must go before the one that it is built on.
    items.sort(key=lambda item: get_args(Kind).index("image" if item.kind == "layer" else item.kind))
    unseen = (
        [replace(no_docker, level="warning", message=f"images are left out: {no_docker.message}")]
        if no_docker
        else []
    )
    problems = [replace(finding, level="warning") for refusal in unread for finding in refusal.findings]
    return Survey([_sparing_what_runs(item, by_name) for item in items], by_name, problems, unseen)


def _sparing_what_runs(item: Item, users: Mapping[str, User]) -> Item:
    running = sorted(name for name in item.recipes if users[name].running)
    return replace(item, spared=f"{', '.join(running)} is running") if running else item
