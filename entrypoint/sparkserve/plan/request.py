"""Everything that a plan is made from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.base.entries import Entry, shown
from sparkserve.base.findings import Finding, Refusal
from sparkserve.base.paths import working_folder
from sparkserve.plan.container_options import ContainerOptions
from sparkserve.plan.image_choice import ImageKnowledge
from sparkserve.recipes.catalogue import STARTER, LoadedRecipe, find_recipe, load_recipe, recipe_name
from sparkserve.recipes.kept import read_kept
from sparkserve.settings.resolve import read_entries as read_entries
from sparkserve.settings.resolve import resolve_settings
from sparkserve.settings.rules import ARCH, ARCH_VARIABLE


@dataclass(frozen=True)
class Request:
    name: str
    loaded: LoadedRecipe | None
    """None when the recipe could not be read; `findings` then says why."""
    entries: Sequence[Entry] = ()
    """From `.env`, then those kept for this recipe, then the command line. A later one wins."""
    inherited: Mapping[str, str] = field(default_factory=dict, repr=False)
    passthrough: Sequence[str] = field(default=(), repr=False)
    """The words after `--`."""
    folder: Path = Path()
    """Where relative file names start."""
    findings: Sequence[Finding] = ()
    solo: bool = False
    """Use this machine alone, whatever CLUSTER_NODES says."""
    assume_nodes: bool = False
    """With no nodes listed, plan for as many as the recipe says. For checking, not for starting."""
    node_env: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By node: variables derived from its hardware. The recipe and the user can override them."""
    values: Mapping[str, str] = field(default_factory=dict)
    """From -o, over a foreign recipe's `defaults`."""
    more_mods: Sequence[str] = ()
    """From --apply-mod."""
    container: ContainerOptions = field(default_factory=ContainerOptions)
    image: ImageKnowledge = "remembered"
    look_at_paths: bool = False
    """This machine is the one that will run it, so the paths that it names must be here."""


def host_environment() -> dict[str, str]:
    """This process's variables, over the one that the launcher supplies as the image does."""
    return {ARCH_VARIABLE: ARCH, **os.environ}


def read_request(
    reference: str | None,
    inherited: Mapping[str, str],
    *,
    folder: Path | None = None,
    env_file: Path | None = None,
    overrides: Sequence[Entry] = (),
    passthrough: Sequence[str] = (),
) -> Request:
    """Read `.env` and the recipe. With no `reference`, the `RECIPE` setting names it, or else the starter."""
    folder = folder or working_folder()
    entries, findings = read_entries(folder, env_file)
    if reference is None:
        reference = resolve_settings([*entries, *overrides], inherited).settings.RECIPE or STARTER
    try:
        loaded = load_recipe(find_recipe(reference, folder), folder)
    except Refusal as refusal:
        loaded = None
        findings += refusal.findings
    name = loaded.name if loaded else recipe_name(shown("", reference))
    kept, of_kept = read_kept(name, folder)
    entries += [*kept, *overrides]
    return Request(name, loaded, entries, inherited, passthrough, folder, [*findings, *of_kept])
