"""The pure function from a request to a plan. The host and the container both call it.

Each step takes the values of earlier steps, changes none of them, and returns a new value with its findings.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from sparkserve.base.entries import Entry, Source, is_secret, secrets_of, shown_finding
from sparkserve.base.findings import Finding, Refusal, capped, error, nearest, warning
from sparkserve.base.paths import project_root, shipped
from sparkserve.flags.table import FlagTable, locked_table, pinned_vllm
from sparkserve.plan import sizes
from sparkserve.plan.adapt import AdaptedRecipe, adapt_recipe, without_secrets
from sparkserve.plan.address import settle_address
from sparkserve.plan.arguments import Arguments
from sparkserve.plan.command import KEY_MIDDLEWARE as KEY_MIDDLEWARE
from sparkserve.plan.command import build_command
from sparkserve.plan.container_options import check_options
from sparkserve.plan.image_choice import Engine
from sparkserve.plan.launch import LOCAL, Launch, NodePlan, Plan
from sparkserve.plan.own_command import own_command
from sparkserve.plan.pitfalls import check_paths, check_pitfalls, check_variable_paths
from sparkserve.plan.placement import listed_nodes, place, with_patience
from sparkserve.plan.request import Request
from sparkserve.plan.variables import DEFAULT_ENV as DEFAULT_ENV
from sparkserve.plan.variables import (
    Variables,
    check_meant_as_settings,
    check_mods_load,
    check_process_limits,
    check_variables,
    engine_env,
    render_variables,
    unused_setting,
)
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.locations import check_names
from sparkserve.recipes.mods import Mod, check_register, known_mods
from sparkserve.recipes.settings import RecipeValues, recipe_values
from sparkserve.recipes.templates import names_in, require_bounded
from sparkserve.recipes.warmup import check_modules
from sparkserve.settings.general import FLAG_SETTINGS, Settings
from sparkserve.settings.resolve import GENERAL_SETTINGS as GENERAL_SETTINGS
from sparkserve.settings.resolve import Resolved, resolve_settings


@dataclass(frozen=True)
class _Deployment:
    """The recipe as it will run, on its nodes and with its settings filled in."""

    adapted: AdaptedRecipe
    addresses: tuple[str, ...]
    mods: tuple[Mod, ...]
    values: RecipeValues
    variables: Variables
    findings: tuple[Finding, ...]


def make_plan(request: Request, table: FlagTable | None = None) -> Plan:
    """Work out what each node runs, and find every problem that can be known beforehand.

    Without `table`, flags are checked against that of the recipe's image, as far as it is known.
    """
    recipe_settings = request.loaded.recipe.settings if request.loaded else {}
    resolved = resolve_settings(request.entries, request.inherited, recipe_settings)
    if request.loaded is None:
        return _without_launch(request, resolved, ())
    try:
        deployment = _deployment(request, request.loaded, resolved, table)
        launch, of_launch = _launch(request, resolved, deployment)
    except Refusal as refusal:
        return _without_launch(request, resolved, refusal.findings)
    findings = (*deployment.findings, *of_launch, *_check_environment(request, resolved, deployment))
    return _plan(request, resolved, launch, findings, deployment.variables)


def _without_launch(request: Request, resolved: Resolved, reasons: Iterable[Finding]) -> Plan:
    """The plan where no command can be made. The user's variables are still checked."""
    variables, table = Variables({}, resolved.engine_variables), locked_table()
    findings = [*reasons, *check_variables(variables, resolved, table)]
    if request.loaded:
        findings += check_meant_as_settings(request.name, variables, resolved, table, ())
    return _plan(request, resolved, None, findings, variables)


def _plan(
    request: Request,
    resolved: Resolved,
    launch: Launch | None,
    findings: Iterable[Finding],
    variables: Variables,
) -> Plan:
    """The plan with each finding once, and no secret in any of them."""
    entries = (*request.entries, *variables.of_recipe.values())
    secrets = secrets_of(request.inherited).union(*(secrets_of({e.name: e.value}) for e in entries))
    found = capped(dict.fromkeys((*request.findings, *resolved.findings, *findings)))
    return Plan(request.name, launch, tuple(shown_finding(finding, secrets) for finding in found))


def _deployment(
    request: Request, written: LoadedRecipe, resolved: Resolved, table: FlagTable | None
) -> _Deployment:
    listed, of_nodes = ([], []) if request.solo else listed_nodes(resolved.settings, resolved.given)
    count = len(listed) or (None if request.assume_nodes else 1)
    adapted = adapt_recipe(written, request, resolved.settings, resolved.given, count)
    adapted = replace(adapted, table=table or adapted.table)
    loaded, recipe = adapted.loaded, adapted.loaded.recipe
    addresses = listed or [LOCAL, *(f"worker{rank}" for rank in range(1, count or recipe.nodes))]
    mods = tuple(known_mods()[name] for name in recipe.mods if name in known_mods())
    values = recipe_values(recipe, adapted.given, resolved.settings, adapted.table)
    require_bounded([recipe.args, recipe.env], values.context, loaded.document.label)
    variables = render_variables(loaded, values.context, resolved)
    findings = (
        *of_nodes,
        *loaded.findings,
        *adapted.findings,
        *check_modules(recipe.warmup),
        *(warning("caution", text, "Nothing, if you have allowed for it.") for text in recipe.cautions),
        *check_names(loaded),
        *_check_vllm_version(loaded, adapted.table),
        *values.findings,
        *_check_declared_settings(loaded, values),
        *variables.findings,
        *(unused_setting(request.name, entry) for entry in _unused(loaded, values)),
    )
    return _Deployment(adapted, tuple(addresses), mods, values, variables, findings)


def _launch(request: Request, resolved: Resolved, deployment: _Deployment) -> tuple[Launch, list[Finding]]:
    adapted, settings = deployment.adapted, resolved.settings
    recipe = adapted.loaded.recipe
    command = build_command(request, adapted, settings, deployment.values)
    env = engine_env(adapted, deployment.variables, settings, command.secrets)
    access, arguments = settle_address(
        command.arguments, request.container.ports, settings.PORT, "VLLM_API_KEY" in env
    )
    nodes, of_nodes = _nodes(request, settings, deployment, arguments, env)
    container = replace(request.container, ports=access.ports, name=settings.CONTAINER_NAME)
    launch = Launch(
        name=adapted.loaded.name,
        recipe=without_secrets(recipe),
        settings=settings,
        supervision=resolved.supervision,
        nodes=nodes,
        host=access.host,
        port=access.port,
        host_env=_host_env(request.inherited, adapted.given, env),
        listen=access.listen,
        container=container,
        engine_id=request.image.image_id if isinstance(request.image, Engine) else None,
    )
    contained = request.image != "no-docker"
    of_paths = chain(
        check_paths(arguments, settings.MODEL_PATH, container.volumes, contained=contained),
        check_variable_paths(
            () if recipe.needs_container else deployment.variables.of_user.values(),
            container.volumes,
            contained=contained,
        ),
    )
    return launch, [
        *command.findings,
        *check_mods_load(recipe.mods, env),
        *access.findings,
        *arguments.findings,
        *_check_sizes(arguments, deployment, settings),
        *of_nodes,
        *check_process_limits(nodes[0].command or nodes[0].argv, nodes[0].env),
        *(of_paths if request.look_at_paths else ()),
        *check_options(container, len(nodes)),
    ]


def _nodes(
    request: Request,
    settings: Settings,
    deployment: _Deployment,
    arguments: Arguments,
    env: Mapping[str, str],
) -> tuple[tuple[NodePlan, ...], list[Finding]]:
    """What each node runs: `vllm serve`, `sglang serve`, or the image's own command."""
    recipe = deployment.adapted.loaded.recipe
    argv = (recipe.engine, "serve", settings.MODEL_PATH or recipe.model.repo, *arguments.words())
    addresses = deployment.addresses[: sizes.ranks(arguments)]
    if len(addresses) > 1 and recipe.device == "gpu" and not recipe.image:
        argv = with_patience(argv)
    nodes = place(addresses, argv, env, settings, recipe.device, request.node_env)
    if recipe.image and recipe.image.command:
        words, findings = own_command(
            recipe.image, arguments, settings.MODEL_PATH, deployment.variables.of_user
        )
        return (replace(nodes[0], command=words),), findings
    return nodes, list(check_pitfalls(arguments, deployment.mods))


def _host_env(
    inherited: Mapping[str, str], given: Mapping[str, Entry], env: Mapping[str, str]
) -> dict[str, str]:
    """The variables for the host's own work. It downloads weights even for an engine that is kept offline."""
    downloading = {name: value for name, value in env.items() if not name.endswith("_OFFLINE")}
    return {**inherited, **{name: entry.value for name, entry in given.items()}, **downloading}


def _check_vllm_version(loaded: LoadedRecipe, table: FlagTable) -> Iterator[Finding]:
    """Refuse a flag table or a mod that is for another vLLM than the one that will run."""
    version, lock = table.vllm.partition("+")[0], project_root() / "wheels.lock"
    ours = loaded.recipe.image is None and table.locked and lock.is_file()
    if ours and (pinned := pinned_vllm(lock)) and version not in pinned:
        message = f"wheels.lock pins vLLM {max(pinned)}, but flags are checked against vLLM {version}"
        fix = f"Make the table again, as {shipped('docs/upgrading.md')} says, or pin vllm=={version} again."
        yield error("stale-flag-table", message, fix)
        version = max(pinned)
    yield from _check_mods(loaded, version)


def _check_mods(loaded: LoadedRecipe, vllm: str) -> Iterator[Finding]:
    for position, name in enumerate(loaded.recipe.mods):
        where = loaded.document.where("mods", position)
        if (mod := known_mods().get(name)) is None:
            guess = nearest(name, known_mods())
            fix = f"Did you mean {guess}?" if guess else f"The mods are: {', '.join(known_mods())}."
            yield error("unknown-mod", f"there is no mod named {name} ({where})", fix)
        elif mod.vllm != vllm:
            message = f"the mod {name} fits vLLM {mod.vllm}, not {vllm} ({where})"
            fix = f"Go back to vLLM {mod.vllm}, or port the mod ({shipped('docs/mods.md')})."
            yield error("mod-version", message, fix)
        else:
            yield from check_register(mod)


def _check_declared_settings(loaded: LoadedRecipe, values: RecipeValues) -> Iterator[Finding]:
    for name in loaded.recipe.settings:
        where = loaded.document.where("settings", name)
        if name in GENERAL_SETTINGS or is_secret(name):
            yield error("bad-recipe", f"{name} cannot be a recipe's setting ({where})", "Set it in .env.")
        elif not str(values.context[name]).strip():
            yield error("empty-env", f"{name} is empty ({where})", "Give it a default.")


def _unused(loaded: LoadedRecipe, values: RecipeValues) -> list[Entry]:
    """The user's settings that reach neither a flag nor a variable."""
    used = FLAG_SETTINGS.keys() | names_in([loaded.recipe.args, loaded.recipe.env])
    if loaded.recipe.device == "cpu":
        used.discard("GPU_MEMORY_UTILIZATION")
    return [entry for name, entry in values.from_user.items() if name not in used]


def _check_sizes(arguments: Arguments, deployment: _Deployment, settings: Settings) -> Iterator[Finding]:
    listing = deployment.adapted.given.get("CLUSTER_NODES")
    named_now = listing is not None and listing.source is Source.OPTION
    yield from sizes.check_counts(arguments)
    yield from sizes.check_nodes(arguments, len(deployment.addresses), named_now=named_now)
    if arguments.loaded.recipe.device == "gpu" and settings.MODEL_PATH is None:
        yield from sizes.check_fit(arguments)


def _check_environment(request: Request, resolved: Resolved, deployment: _Deployment) -> Iterator[Finding]:
    recipe, table = deployment.adapted.loaded.recipe, deployment.adapted.table
    also_read = {name for mod in deployment.mods for name in mod.env}
    if recipe.own_command:
        also_read.update(recipe.env)
    if foreign := deployment.adapted.loaded.foreign:  # its command may name the user's variables
        also_read.update(re.findall(r"\$\{?(\w+)", str(foreign.data.get("command"))))
    yield from check_variables(deployment.variables, resolved, table, also_read)
    yield from check_meant_as_settings(request.name, deployment.variables, resolved, table, also_read)
