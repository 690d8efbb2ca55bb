"""Fit a recipe to one request: a foreign file's values, the nodes at hand, mods, image and device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from sparkserve.base.entries import Entry, Source, shown
from sparkserve.base.findings import Finding, Refusal, error
from sparkserve.base.yamlfile import Document
from sparkserve.flags.layer import long_name
from sparkserve.flags.table import FlagTable, locked_table
from sparkserve.flags.words import SECRET_FLAGS
from sparkserve.plan.image_choice import Choice, choose_image
from sparkserve.plan.request import Request
from sparkserve.plan.sizes import SHARE, SHARE_IN_GB, written_share
from sparkserve.recipes import script_mods
from sparkserve.recipes.catalogue import LoadedRecipe, catalogue, load_recipe, read_foreign
from sparkserve.recipes.foreign.translate import SETTING_OF_VALUE, UserChoices, dropped_to_one_gpu
from sparkserve.recipes.mods import CPU_MOD, known_mods
from sparkserve.recipes.schema import Recipe, Scalar
from sparkserve.recipes.settings import resolve_recipe_settings
from sparkserve.settings.eugr import LAUNCHERS_ENV
from sparkserve.settings.general import FLAG_SETTINGS, Settings

# What the CPU engine needs and a recipe written for a GPU does not say.
_CPU_ARGS = {"dtype": "float32", "enforce-eager": True, "kv-cache-memory-bytes": "2G"}
_CPU_ENV: dict[str, Scalar] = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# Threads that spin while they wait make shared cores several times slower.
_CPU_THREADS: dict[str, Scalar] = {"OMP_WAIT_POLICY": "PASSIVE"}
_SHARE_SETTING, _SIZE_SETTING = "GPU_MEMORY_UTILIZATION", "TENSOR_PARALLEL_SIZE"


@dataclass(frozen=True)
class AdaptedRecipe:
    """A recipe that fits one request. Later steps read its fields, whatever format the file had."""

    loaded: LoadedRecipe
    table: FlagTable
    given: dict[str, Entry]
    """The user's entries, less those that the recipe has taken up."""
    findings: list[Finding]
    default_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that the recipe's usual launcher supplies. Any other source of one is stronger."""
    drops_ray: bool = False
    """A request for Ray is left out with a warning, and not refused."""
    written_share: float | None = None
    """The file's memory share (0 for none), where the user's may have taken its place in `args`."""


@cache
def shipped_recipes() -> tuple[Recipe, ...]:
    """The catalogue's recipes that load. A broken one is reported when it is the one in use."""
    recipes = []
    for path in catalogue().values():
        try:
            recipes.append(load_recipe(path).recipe)
        except Refusal:
            continue
    return tuple(recipes)


def adapt_recipe(
    loaded: LoadedRecipe, request: Request, settings: Settings, given: Mapping[str, Entry], nodes: int | None
) -> AdaptedRecipe:
    """Fit the recipe to `nodes` machines, or to as many as it asks for if that is None.

    Raises `Refusal` where no command can be made.
    """
    if loaded.foreign and loaded.path:
        return _adapt_foreign(loaded, loaded.foreign, loaded.path, request, settings, given, nodes)
    choice = _choose(loaded, request, settings, given)
    given, findings, recipe = dict(given), list(choice.findings), loaded.recipe
    for name in request.values:
        message = f"-o {name} is for the `defaults` of an eugr or sparkrun recipe"
        findings.append(error("unused-option", message, "Use -e NAME=VALUE for this recipe's settings."))
    if request.solo and recipe.nodes > 1 and not recipe.cluster_only and _SIZE_SETTING not in given:
        given[_SIZE_SETTING] = Entry(_SIZE_SETTING, "1", "--solo", Source.OPTION)
        findings.append(dropped_to_one_gpu(recipe.nodes, loaded.document.where("nodes")))
    fitted = _with_known_size(_on_device(choice, settings.RECIPE_DEVICE or recipe.device, nodes))
    return AdaptedRecipe(fitted, choice.table, given, findings)


def _adapt_foreign(
    loaded: LoadedRecipe,
    source: Document,
    path: Path,
    request: Request,
    settings: Settings,
    given: Mapping[str, Entry],
    nodes: int | None,
) -> AdaptedRecipe:
    """Translate the file for this request. Whatever else sets it apart becomes a field of the result."""
    choices = _user_choices(loaded, request, settings, given, nodes)
    # The image's own vLLM reads the command: another one may abbreviate, negate and count differently.
    table = _choose(loaded, request, settings, given).table
    choice = _choose(read_foreign(source, path, table, choices), request, settings, given)
    if replace(choice.table, exact=table.exact) != table:  # the file's `overrides` chose another image
        choice = _choose(read_foreign(source, path, choice.table, choices), request, settings, given)
    given = dict(given)
    if SHARE_IN_GB[2:] in loaded.recipe.args and _SHARE_SETTING in given:
        if "gpu_memory_utilization" in choices.values:
            del given[_SHARE_SETTING]
        else:
            choice = replace(choice, loaded=_without_flag(choice.loaded, SHARE_IN_GB))
    recipe = choice.loaded.recipe
    device = settings.RECIPE_DEVICE or ("cpu" if CPU_MOD in recipe.mods else recipe.device)
    return AdaptedRecipe(
        _with_known_size(_on_device(choice, device, nodes)),
        choice.table,
        given,
        choice.findings,
        default_env=LAUNCHERS_ENV if device == "gpu" else {},
        drops_ray=True,
        written_share=written_share(loaded) or 0.0,
    )


def _choose(loaded: LoadedRecipe, request: Request, settings: Settings, given: Mapping[str, Entry]) -> Choice:
    """Locate the recipe's run.sh mods, and choose its image."""
    located, problems = script_mods.resolve(
        loaded, request.more_mods, settings.SKIP_MODS, request.folder, settings.MODS_PATH
    )
    choice = choose_image(located, given["RECIPE_IMAGE"] if settings.RECIPE_IMAGE else None, request.image)
    return replace(choice, findings=[*problems, *choice.findings])


def _user_choices(
    loaded: LoadedRecipe, request: Request, settings: Settings, given: Mapping[str, Entry], nodes: int | None
) -> UserChoices:
    """The user's settings as values for a foreign file's template, which may use one in several flags."""
    typed, accepted, _ = resolve_recipe_settings(loaded.recipe, given, locked_table())
    values: dict[str, Any] = dict(request.values)
    for key, name in SETTING_OF_VALUE.items():
        if name in (accepted if name in FLAG_SETTINGS else given):
            value = typed[name] if name in FLAG_SETTINGS else getattr(settings, name)
            if re.fullmatch(r"[\w.:/-]+", str(value)):
                values[key] = value
    if SHARE_IN_GB[2:] in loaded.recipe.args and (share := values.pop("gpu_memory_utilization", 0)) > 1:
        values["gpu_memory_utilization"] = f"{share:g}"
    variables = {
        name: entry.value for name, entry in given.items() if not entry.inherited or name == "API_KEY"
    }
    return UserChoices(nodes, values, variables)


def _without_flag(loaded: LoadedRecipe, name: str) -> LoadedRecipe:
    return loaded.changed(args={key: value for key, value in loaded.recipe.args.items() if key != name[2:]})


def _on_device(choice: Choice, device: str, nodes: int | None) -> LoadedRecipe:
    loaded, recipe = choice.loaded, choice.loaded.recipe
    others = [mod for mod in recipe.mods if mod != CPU_MOD]
    if device == recipe.device:
        return loaded
    if device == "gpu" or recipe.engine != "vllm":
        return loaded.changed(device=device, mods=others)
    # Another image may have a CPU platform of its own, or a vLLM that ours does not fit.
    fits = choice.table.vllm.partition("+")[0] == known_mods()[CPU_MOD].vllm
    ours = fits and not (choice.engine and choice.engine.has_platform)
    mods = [*others, CPU_MOD] if ours else others
    return replace(loaded, recipe=on_cpu(recipe, solo=nodes == 1)).changed(mods=mods)


def on_cpu(recipe: Recipe, *, solo: bool) -> Recipe:
    spelt = {key.replace("_", "-").lstrip("-"): key for key in recipe.args}
    args = {key: value for key, value in _CPU_ARGS.items() if key not in spelt} | recipe.args
    changes = {
        "device": "cpu",
        "settings": {name: value for name, value in recipe.settings.items() if name != _SHARE_SETTING},
        "args": {key: value for key, value in args.items() if key != spelt.get(SHARE[2:])},
        "env": _CPU_THREADS | (_CPU_ENV if solo else {}) | recipe.env,
        "warmup": [],
    }
    return recipe.model_copy(update=changes)


def without_secrets(recipe: Recipe) -> Recipe:
    """The recipe less any key written in its file, so that it can go into records and reports."""
    args = {
        key: value
        for key, value in recipe.args.items()
        if long_name(key.replace("_", "-")) not in SECRET_FLAGS
    }
    env = {name: value for name, value in recipe.env.items() if shown(name, str(value)) == str(value)}
    return recipe.model_copy(update={"args": args, "env": env})


def _with_known_size(loaded: LoadedRecipe) -> LoadedRecipe:
    """Add the model's size from the catalogue, so that weights too large are refused before the download."""
    model = loaded.recipe.model
    if model.size_gb is not None:
        return loaded
    known = next((other.model for other in shipped_recipes() if other.model.repo == model.repo), None)
    # A fork may keep part of the weights on disk in its own way.
    if known is None or (known.on_disk_gb and loaded.recipe.needs_container):
        return loaded
    return loaded.changed(
        model=model.model_copy(update={"size_gb": known.size_gb, "on_disk_gb": known.on_disk_gb})
    )


# Earlier names.
Tailored = AdaptedRecipe
tailor = adapt_recipe
