"""The pure function from a request to a plan. The host and the container both call it."""

import ipaddress
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from sparkserve.plan import environment, sizes
from sparkserve.plan.arguments import GENERAL_FLAGS, Arguments
from sparkserve.plan.catalogue import LoadedRecipe, catalogue, load_recipe
from sparkserve.plan.entries import INHERITED, Entry, is_secret, redact, secrets_of
from sparkserve.plan.findings import Finding, Refusal, error, nearest, warning
from sparkserve.plan.flags.table import FlagTable, locked_table
from sparkserve.plan.flags.words import SECRET_FLAGS
from sparkserve.plan.launch import LOCAL, Launch, NodePlan, Plan
from sparkserve.plan.mods import Mod, known_mods
from sparkserve.plan.network import cluster_env
from sparkserve.plan.pitfalls import advise, check_pitfalls
from sparkserve.plan.request import Request
from sparkserve.plan.settings import FLAG_SETTINGS, Settings, read_settings, setting_fields
from sparkserve.plan.supervision import Supervision
from sparkserve.plan.templates import as_text, names_in, render
from sparkserve.plan.tunables import resolve_tunables

GENERAL_SETTINGS = frozenset((*setting_fields(Settings), *setting_fields(Supervision)))
KEY_MIDDLEWARE = "sparkserve.container.access.RequireApiKey"
DEFAULT_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    # Cold starts on a Spark have taken 32 minutes. The supervisor notices a real hang sooner.
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1800",
}


def make_plan(request: Request, table: FlagTable | None = None) -> Plan:
    planner = _Planner(request, table or locked_table())
    launch = planner.assemble(request.loaded) if request.loaded else None
    planner.check_environment()
    secrets = secrets_of(request.inherited).union(*(secrets_of({e.name: e.value}) for e in request.entries))
    findings = [
        replace(finding, message=redact(finding.message, secrets), fix=redact(finding.fix, secrets))
        for finding in map(advise, dict.fromkeys(planner.findings))
    ]
    return Plan(request.name, launch, tuple(findings))


@cache
def _catalogue_settings() -> frozenset[str]:
    """The settings that some shipped recipe has. A broken recipe is reported when it is the one in use."""
    names: set[str] = set()
    for path in catalogue().values():
        try:
            names.update(load_recipe(path).recipe.settings)
        except Refusal:
            continue
    return frozenset(names)


class _Planner:
    def __init__(self, request: Request, table: FlagTable) -> None:
        self.request, self.table = request, table
        own = request.loaded.recipe.settings if request.loaded else {}
        self.setting_names = GENERAL_SETTINGS | FLAG_SETTINGS.keys() | own.keys()
        self.entries, shadowed = environment.choose_entries(
            request.entries, request.inherited, self.setting_names
        )
        self.given = {name: entry for name, entry in self.entries.items() if not entry.blank}
        self.settings, bad_settings = read_settings(Settings, self.given)
        self.supervision, bad_supervision = read_settings(Supervision, self.given)
        self.findings = [*request.findings, *shadowed, *bad_settings, *bad_supervision]
        self.mods: list[Mod] = []
        self.recipe_env: dict[str, Entry] = {}
        self.user_env = {
            name: entry
            for name, entry in self.entries.items()
            if name not in self.setting_names and environment.is_for_engine(entry)
        }

    def assemble(self, loaded: LoadedRecipe) -> Launch:
        recipe = loaded.recipe
        self.findings += loaded.findings
        self.findings += [warning("caution", text, "See the recipe's comments.") for text in recipe.cautions]
        self.findings += self._choose_mods(loaded)
        values, from_user, findings = resolve_tunables(recipe, self.given, self.table)
        self.findings += findings
        context = values | {"model": recipe.model.model_dump()}
        if recipe.drafter:
            context["drafter"] = recipe.drafter.model_dump()
        self.findings += self._render_env(loaded, context)
        self.findings += self._check_unused(loaded, from_user)

        arguments = self._stack_arguments(loaded, context, values, from_user)
        env = self._engine_env(loaded, self._take_secrets(arguments))
        host, port = str(arguments.value("--host")), arguments.value("--port") or self.settings.PORT
        self.findings += self._check_access(host, port, arguments, "VLLM_API_KEY" in env)

        listed = None if self.request.solo else self.settings.CLUSTER_NODES
        addresses = listed.split(",") if listed else [LOCAL]
        if self.request.assume_nodes and not listed:
            addresses += [f"worker{rank}" for rank in range(1, recipe.nodes)]
        self.findings += [
            *arguments.findings,
            *check_pitfalls(arguments, self.mods),
            *sizes.check_counts(arguments),
        ]
        self.findings += sizes.check_nodes(arguments, len(addresses))
        if recipe.device == "gpu" and self.settings.MODEL_PATH is None:
            self.findings += sizes.check_fit(arguments)

        argv = ("vllm", "serve", self.settings.MODEL_PATH or recipe.model.repo, *arguments.words())
        nodes = self._nodes(addresses[: sizes.ranks(arguments)], argv, env, recipe.device)
        host_env = {
            **self.request.inherited,
            **{name: entry.value for name, entry in self.given.items()},
            **env,
        }
        return Launch(loaded.name, recipe, self.settings, self.supervision, nodes, host, port, host_env)

    def check_environment(self) -> None:
        merged = self.recipe_env | self.entries
        arch = environment.ARCH_VARIABLE
        self.findings += environment.check_not_empty(merged.values(), self.settings.ALLOW_EMPTY_ENV)
        self.findings += environment.check_arch(merged.get(arch))
        self.findings += environment.check_shell_only(merged.values())
        if arch in self.recipe_env:
            self.findings += environment.check_arch(self.recipe_env[arch])
        of_mods = {name for mod in self.mods for name in mod.env}
        engine_env = (self.recipe_env | self.user_env).values()
        self.findings += environment.check_engine_variables(engine_env, self.table, of_mods)
        for name, entry in self.user_env.items():
            if (
                entry.origin == INHERITED
                or name in of_mods
                or name in self.recipe_env
                or not self.request.loaded
            ):
                continue
            if not name.startswith(environment.ENGINE_PREFIXES) and name in _catalogue_settings():
                self.findings.append(self._unused(entry))
            elif misspelt := environment.check_spelling(entry, self.setting_names, self.table):
                self.findings.append(misspelt)

    def _choose_mods(self, loaded: LoadedRecipe) -> Iterator[Finding]:
        for position, name in enumerate(loaded.recipe.mods):
            where = loaded.document.where("mods", position)
            if (mod := known_mods().get(name)) is None:
                guess = nearest(name, known_mods())
                fix = f"Did you mean {guess}?" if guess else f"The mods are: {', '.join(known_mods())}."
                yield error("unknown-mod", f"there is no mod named {name} ({where})", fix)
                continue
            self.mods.append(mod)
            if mod.vllm != self.table.vllm:
                message = f"the mod {name} fits vLLM {mod.vllm}, not {self.table.vllm} ({where})"
                yield error(
                    "mod-version", message, f"Go back to vLLM {mod.vllm}, or port the mod (docs/mods.md)."
                )

    def _render_env(self, loaded: LoadedRecipe, context: Mapping[str, Any]) -> Iterator[Finding]:
        for name in loaded.recipe.settings:
            where = loaded.document.where("settings", name)
            if name in GENERAL_SETTINGS or is_secret(name):
                yield error("bad-recipe", f"{name} cannot be a recipe's setting ({where})", "Set it in .env.")
            elif not str(context[name]).strip():
                yield error("empty-env", f"{name} is empty ({where})", "Give it a default.")
        for name, template in loaded.recipe.env.items():
            where = loaded.document.where("env", name)
            try:
                value = render(template, context, where)
            except Refusal as refusal:
                yield from refusal.findings
                continue
            if value is not None:
                self.recipe_env[name] = Entry(
                    name, as_text(int(value) if isinstance(value, bool) else value), where
                )

    def _check_unused(self, loaded: LoadedRecipe, from_user: Mapping[str, Entry]) -> Iterator[Finding]:
        used = FLAG_SETTINGS.keys() | names_in([loaded.recipe.args, loaded.recipe.env])
        if loaded.recipe.device == "cpu":
            used.discard("GPU_MEMORY_UTILIZATION")
        return (self._unused(entry) for name, entry in from_user.items() if name not in used)

    def _unused(self, entry: Entry) -> Finding:
        message = f"{self.request.name} does not use {entry}"
        return warning(
            "unused-setting", message, "Nothing, if it is meant for another recipe. Otherwise remove it."
        )

    def _stack_arguments(
        self,
        loaded: LoadedRecipe,
        context: Mapping[str, Any],
        values: Mapping[str, Any],
        from_user: Mapping[str, Entry],
    ) -> Arguments:
        recipe, settings = loaded.recipe, self.settings
        arguments = Arguments(loaded, self.table, self.request.folder)
        if settings.MODEL_PATH:
            arguments.put("--served-model-name", recipe.model.repo, loaded.document.where("model", "repo"))
        elif recipe.model.revision:
            arguments.put("--revision", recipe.model.revision, loaded.document.where("model", "revision"))
        arguments.add_recipe(context)
        if recipe.device == "gpu" and sizes.SHARE not in arguments.flags:
            values = {"GPU_MEMORY_UTILIZATION": sizes.DEFAULT_SHARE, **values}
        recipes_share = arguments.value(sizes.SHARE)
        if "GPU_MEMORY_UTILIZATION" in recipe.settings:
            default = recipe.setting("GPU_MEMORY_UTILIZATION").default
            recipes_share = default if isinstance(default, int | float) else None
        arguments.add_settings(values, from_user)
        for flag, value in (("--host", settings.BIND_ADDRESS), ("--port", settings.PORT)):
            entry = self.given.get(GENERAL_FLAGS[flag])
            if entry or flag not in arguments.flags:
                arguments.put(flag, value, f"{entry.name}, {entry.origin}" if entry else "the default")
        if extra := self.given.get("EXTRA_VLLM_ARGS"):
            arguments.add_extra(extra)
        arguments.add_passthrough(self.request.passthrough)

        self.findings += sizes.check_share(arguments, recipes_share, settings.ALLOW_HIGH_MEMORY)
        if recipe.device == "cpu" and "GPU_MEMORY_UTILIZATION" in from_user:
            arguments.flags.pop(sizes.SHARE, None)
        return arguments

    def _take_secrets(self, arguments: Arguments) -> dict[str, str]:
        """Secrets travel in the environment: any user of a machine can read a command line."""
        given = {"API_KEY": self.settings.API_KEY, "HF_TOKEN": self.settings.HF_TOKEN}
        secrets = {name: value.get_secret_value() for name, value in given.items() if value}
        for flag, name in SECRET_FLAGS.items():
            if (argument := arguments.flags.pop(flag, None)) is None or not argument.values:
                continue
            if len(argument.values) > 1:
                self.findings.append(
                    error("bad-value", f"{flag} has several values ({argument.origin})", f"Set {name}.")
                )
            if flag in arguments.from_user or name not in secrets:
                secrets[name] = argument.values[0]
        if "API_KEY" in secrets:
            secrets["VLLM_API_KEY"] = secrets.pop("API_KEY")
            others = arguments.flags["--middleware"].values if "--middleware" in arguments.flags else ()
            arguments.put("--middleware", [*others, KEY_MIDDLEWARE], "API_KEY")
        return secrets

    def _engine_env(self, loaded: LoadedRecipe, secrets: Mapping[str, str]) -> dict[str, str]:
        env = DEFAULT_ENV | {name: entry.value for name, entry in (self.recipe_env | self.user_env).items()}
        if loaded.recipe.mods:
            env["SPARKSERVE_MODS"] = ",".join(loaded.recipe.mods)
            if "sparkserve" not in env.get("VLLM_PLUGINS", "sparkserve").split(","):
                message = f"VLLM_PLUGINS={env['VLLM_PLUGINS']} would turn off the recipe's mods"
                self.findings.append(
                    error("mods-disabled", message, "Add sparkserve to that list, or remove it.")
                )
        return dict(sorted((env | dict(secrets)).items()))

    def _check_access(self, host: str, port: int, arguments: Arguments, has_key: bool) -> Iterator[Finding]:
        if not 0 < port < 65536:
            yield error(
                "bad-value", f"{port} is not a port ({arguments.flags['--port'].origin})", "Set PORT=8000."
            )
        try:
            local = host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            local = False  # a host name
        if not local and not has_key:
            origin = arguments.flags["--host"].origin
            message = (
                f"the server listens on {host} ({origin}) with no key, so anyone who reaches it can use it"
            )
            yield warning("open-port", message, "Set API_KEY, or BIND_ADDRESS=127.0.0.1.")

    def _nodes(
        self, addresses: list[str], argv: tuple[str, ...], env: Mapping[str, str], device: str
    ) -> tuple[NodePlan, ...]:
        if len(addresses) == 1:
            return (NodePlan(0, addresses[0], argv, env),)
        common = cluster_env(self.settings, device)
        envs = [{**common, **self.request.node_env.get(address, {}), **env} for address in addresses]
        head = envs[0].get("VLLM_HOST_IP") or addresses[0].rpartition("@")[2].partition(":")[0]
        nodes = []
        for rank, address in enumerate(addresses):
            place: tuple[str, ...] = (
                "--nnodes",
                str(len(addresses)),
                "--node-rank",
                str(rank),
                "--master-addr",
                head,
            )
            place += ("--master-port", str(self.settings.MASTER_PORT), *(["--headless"] if rank else []))
            nodes.append(NodePlan(rank, address, argv + place, envs[rank]))
        return tuple(nodes)
