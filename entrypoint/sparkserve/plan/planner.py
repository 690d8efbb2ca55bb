"""The pure function from a request to a plan. The host and the container both call it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sparkserve.base.entries import INHERITED, Entry, is_secret, redact, secrets_of
from sparkserve.base.findings import Finding, Refusal, error, nearest, warning
from sparkserve.flags.table import FlagTable, locked_table
from sparkserve.flags.values import as_text
from sparkserve.flags.words import SECRET_FLAGS
from sparkserve.plan import sizes
from sparkserve.plan.adapt import adapt_recipe, shipped_recipes, without_secrets
from sparkserve.plan.address import plan_access
from sparkserve.plan.arguments import GENERAL_FLAGS, Arguments
from sparkserve.plan.container_options import check_options
from sparkserve.plan.image_choice import Engine
from sparkserve.plan.launch import LOCAL, Launch, Plan
from sparkserve.plan.own_command import own_command
from sparkserve.plan.pitfalls import advise, check_pitfalls
from sparkserve.plan.placement import listed_nodes, place
from sparkserve.plan.request import Request
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.foreign.translate import EXECUTOR, ON_NATIVE_EXECUTOR
from sparkserve.recipes.foreign.variables import LAUNCHERS_ENV, is_forwarded, read_eugr_keys
from sparkserve.recipes.mods import Mod, known_mods
from sparkserve.recipes.settings import resolve_recipe_settings
from sparkserve.recipes.templates import names_in, render
from sparkserve.recipes.warmup import check_modules
from sparkserve.settings import rules
from sparkserve.settings.general import FLAG_SETTINGS, Settings, read_settings, setting_fields
from sparkserve.settings.supervision import Supervision

GENERAL_SETTINGS = frozenset((*setting_fields(Settings), *setting_fields(Supervision)))
KEY_MIDDLEWARE = "sparkserve.container.access.RequireApiKey"
DEFAULT_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    # Cold starts on a Spark have taken 32 minutes. The supervisor notices a real hang sooner.
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1800",
}


def make_plan(request: Request, table: FlagTable | None = None) -> Plan:
    """Without `table`, flags are checked against that of the recipe's image, as far as it is known."""
    planner, launch = _Planner(request), None
    try:
        launch = planner.assemble(request.loaded, table) if request.loaded else None
    except Refusal as refusal:
        planner.findings += refusal.findings
    planner.check_environment()
    entries = (*request.entries, *planner.recipe_env.values())
    secrets = secrets_of(request.inherited).union(*(secrets_of({e.name: e.value}) for e in entries))
    findings = [
        replace(finding, message=redact(finding.message, secrets), fix=redact(finding.fix, secrets))
        for finding in map(advise, dict.fromkeys(planner.findings))
    ]
    return Plan(request.name, launch, tuple(findings))


class _Planner:
    def __init__(self, request: Request) -> None:
        self.request, self.table = request, locked_table()
        own = request.loaded.recipe.settings if request.loaded else {}
        self.setting_names = GENERAL_SETTINGS | FLAG_SETTINGS.keys() | own.keys()
        entries, inherited, of_eugr = read_eugr_keys(request.entries, request.inherited)
        self.entries, shadowed = rules.choose_entries(entries, inherited, self.setting_names)
        self.given = {name: entry for name, entry in self.entries.items() if not entry.blank}
        self.settings, bad_settings = read_settings(Settings, self.given)
        self.supervision, bad_supervision = read_settings(Supervision, self.given)
        self.findings = [*request.findings, *of_eugr, *shadowed, *bad_settings, *bad_supervision]
        self.mods: list[Mod] = []
        self.recipe_env: dict[str, Entry] = {}
        self.of_image: set[str] = set()
        """The variables that an image's own command reads."""
        self.user_env = {
            name: entry
            for name, entry in self.entries.items()
            if name not in self.setting_names and (rules.is_for_engine(entry) or is_forwarded(entry))
        }

    def assemble(self, written: LoadedRecipe, table: FlagTable | None) -> Launch:
        request, settings = self.request, self.settings
        addresses, findings = ([], []) if request.solo else listed_nodes(settings, self.given)
        count = len(addresses) or (None if request.assume_nodes else 1)
        tailored = adapt_recipe(written, request, settings, self.given, count)
        loaded, self.table, self.given = tailored.loaded, table or tailored.table, tailored.given
        recipe = loaded.recipe
        addresses = addresses or [LOCAL, *(f"worker{rank}" for rank in range(1, count or recipe.nodes))]
        self.findings += [*findings, *loaded.findings, *tailored.findings, *check_modules(recipe.warmup)]
        self.findings += [
            warning("caution", text, "Nothing, if you have allowed for it.") for text in recipe.cautions
        ]
        self.findings += self._choose_mods(loaded)
        values, from_user, findings = resolve_recipe_settings(recipe, self.given, self.table)
        self.findings += findings
        context = values | {
            "model": recipe.model.model_dump(),
            "BIND_ADDRESS": settings.BIND_ADDRESS,
            "PORT": settings.PORT,
        }
        if recipe.drafter:
            context["drafter"] = recipe.drafter.model_dump()
        self.findings += self._render_env(loaded, context)
        self.findings += self._check_unused(loaded, from_user)

        arguments = self._stack_arguments(loaded, context, values, from_user)
        env = self._engine_env(loaded, self._take_secrets(arguments))
        access = plan_access(arguments, request.container.ports, settings.PORT, "VLLM_API_KEY" in env)
        self.findings += [
            *access.findings,
            *arguments.findings,
            *self._check_sizes(arguments, len(addresses)),
        ]

        argv = ("vllm", "serve", settings.MODEL_PATH or recipe.model.repo, *arguments.words())
        nodes = place(
            addresses[: sizes.ranks(arguments)], argv, env, settings, recipe.device, request.node_env
        )
        if recipe.image and recipe.image.command:
            command, findings = own_command(recipe.image, arguments, settings.MODEL_PATH, self.user_env)
            self.findings += findings
            nodes, self.of_image = (replace(nodes[0], command=command),), set(recipe.env)
        else:
            self.findings += check_pitfalls(arguments, self.mods)
        container = replace(request.container, ports=access.ports, name=settings.CONTAINER_NAME)
        self.findings += check_options(container, len(nodes))
        return Launch(
            name=loaded.name,
            recipe=without_secrets(recipe),
            settings=settings,
            supervision=self.supervision,
            nodes=nodes,
            host=access.host,
            port=access.port,
            host_env=self._host_env(env),
            listen=access.listen,
            container=container,
            engine_id=request.image.image_id if isinstance(request.image, Engine) else None,
        )

    def _host_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """A recipe that keeps its engine offline still has its weights downloaded."""
        downloading = {name: value for name, value in env.items() if not name.endswith("_OFFLINE")}
        return {**self.request.inherited, **{name: e.value for name, e in self.given.items()}, **downloading}

    def _check_sizes(self, arguments: Arguments, available: int) -> Iterator[Finding]:
        listing = self.given.get("CLUSTER_NODES")
        yield from sizes.check_counts(arguments)
        yield from sizes.check_nodes(arguments, available, named_now=bool(listing and listing.origin == "-n"))
        if arguments.loaded.recipe.device == "gpu" and self.settings.MODEL_PATH is None:
            yield from sizes.check_fit(arguments)

    def check_environment(self) -> None:
        merged = self.recipe_env | self.entries
        arch = rules.ARCH_VARIABLE
        self.findings += rules.check_not_empty(merged.values(), self.settings.ALLOW_EMPTY_ENV)
        self.findings += rules.check_arch(merged.get(arch))
        self.findings += rules.check_shell_only(merged.values())
        if arch in self.recipe_env:
            self.findings += rules.check_arch(self.recipe_env[arch])
        of_mods = {name for mod in self.mods for name in mod.env} | self.of_image
        engine_env = (self.recipe_env | self.user_env).values()
        self.findings += rules.check_engine_variables(engine_env, self.table, of_mods)
        for name, entry in self.user_env.items():
            if (
                entry.origin == INHERITED
                or is_forwarded(entry)
                or name in of_mods
                or name in self.recipe_env
                or not self.request.loaded
            ):
                continue
            if not name.startswith(rules.ENGINE_PREFIXES) and any(
                name in other.settings for other in shipped_recipes()
            ):
                self.findings.append(self._unused(entry))
            elif misspelt := rules.check_spelling(entry, self.setting_names, self.table):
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
            if mod.vllm != self.table.vllm.partition("+")[0]:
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
                if name in self.user_env and is_forwarded(self.user_env[name]):
                    del self.user_env[name], self.entries[name]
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
        recipes_share = arguments.value(sizes.SHARE)
        if loaded.foreign and "GPU_MEMORY_UTILIZATION" in from_user:  # the template holds the user's by now
            recipes_share = sizes.written_share(self.request.loaded or loaded)
        if "GPU_MEMORY_UTILIZATION" in recipe.settings:
            default = recipe.setting("GPU_MEMORY_UTILIZATION").default
            recipes_share = default if isinstance(default, int | float) else None
        arguments.add_settings(values, from_user)
        if recipe.device == "gpu" and not arguments.flags.keys() & {sizes.SHARE, sizes.SHARE_IN_GB}:
            arguments.put(sizes.SHARE, sizes.DEFAULT_SHARE, "the default")
        for flag, value in (("--host", settings.BIND_ADDRESS), ("--port", settings.PORT)):
            entry = self.given.get(GENERAL_FLAGS[flag])
            if entry or flag not in arguments.flags:
                arguments.put(flag, value, f"{entry.name}, {entry.origin}" if entry else "the default")
        if extra := self.given.get("EXTRA_VLLM_ARGS"):
            arguments.add_extra(extra)
        arguments.add_passthrough(self.request.passthrough)
        if arguments.value(EXECUTOR) == "ray" and loaded.foreign:
            message = f"{arguments.flags.pop(EXECUTOR)} is left out"
            self.findings.append(warning("no-ray", message, ON_NATIVE_EXECUTOR))
        if sizes.SHARE_IN_GB in arguments.from_user and sizes.SHARE not in arguments.from_user:
            arguments.flags.pop(sizes.SHARE, None)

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
        defaults = DEFAULT_ENV | (LAUNCHERS_ENV if loaded.foreign and loaded.recipe.device == "gpu" else {})
        env = defaults | {name: entry.value for name, entry in (self.recipe_env | self.user_env).items()}
        if self.settings.ALLOW_LOCK_DRIFT:
            env["ALLOW_LOCK_DRIFT"] = "1"
        if loaded.recipe.mods:
            env["SPARKSERVE_MODS"] = ",".join(loaded.recipe.mods)
            if "sparkserve" not in env.get("VLLM_PLUGINS", "sparkserve").split(","):
                message = f"VLLM_PLUGINS={env['VLLM_PLUGINS']} would turn off the recipe's mods"
                self.findings.append(
                    error("mods-disabled", message, "Add sparkserve to that list, or remove it.")
                )
        return dict(sorted((env | dict(secrets)).items()))
