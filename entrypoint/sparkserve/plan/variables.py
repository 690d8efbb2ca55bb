"""The engine's environment: the recipe's variables, the user's over them, and the checks on both."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sparkserve.base.entries import Entry, Source
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.flags.table import FlagTable
from sparkserve.flags.values import as_text
from sparkserve.plan.adapt import AdaptedRecipe, shipped_recipes
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.templates import render
from sparkserve.settings import rules
from sparkserve.settings.eugr import is_forwarded
from sparkserve.settings.general import Settings
from sparkserve.settings.resolve import Resolved

DEFAULT_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    # Cold starts on a Spark have taken 32 minutes. The supervisor notices a real hang sooner.
    "VLLM_ENGINE_READY_TIMEOUT_S": "3600",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "1800",
}


@dataclass(frozen=True)
class Variables:
    """The variables for the engine, by who set them."""

    of_recipe: Mapping[str, Entry]
    of_user: Mapping[str, Entry]
    """Stronger than the recipe's."""
    findings: tuple[Finding, ...] = ()

    @property
    def merged(self) -> dict[str, Entry]:
        return {**self.of_recipe, **self.of_user}


def render_variables(loaded: LoadedRecipe, context: Mapping[str, Any], resolved: Resolved) -> Variables:
    """Fill in the recipe's `env`. It beats a variable that the user wrote with eugr's CONTAINER_ prefix."""
    of_recipe: dict[str, Entry] = {}
    findings: list[Finding] = []
    for name, template in loaded.recipe.env.items():
        where = loaded.document.where("env", name)
        try:
            value = render(template, context, where)
        except Refusal as refusal:
            findings += refusal.findings
            continue
        if value is not None:
            text = as_text(int(value) if isinstance(value, bool) else value)
            of_recipe[name] = Entry(name, text, where, Source.RECIPE)
    of_user = {
        name: entry
        for name, entry in resolved.engine_variables.items()
        if not (name in of_recipe and is_forwarded(entry))
    }
    return Variables(of_recipe, of_user, tuple(findings))


def engine_env(
    adapted: AdaptedRecipe, variables: Variables, settings: Settings, secrets: Mapping[str, str]
) -> dict[str, str]:
    """The environment that every node's vLLM gets."""
    env = {**DEFAULT_ENV, **adapted.default_env}
    env |= {name: entry.value for name, entry in variables.merged.items()}
    if settings.ALLOW_LOCK_DRIFT:
        env["ALLOW_LOCK_DRIFT"] = "1"
    if mods := adapted.loaded.recipe.mods:
        env["SPARKSERVE_MODS"] = ",".join(mods)
    return dict(sorted({**env, **secrets}.items()))


def check_mods_load(mods: Collection[str], env: Mapping[str, str]) -> Iterator[Finding]:
    """Refuse a list of vLLM's plugins that leaves out the one which loads the recipe's mods."""
    if mods and "sparkserve" not in env.get("VLLM_PLUGINS", "sparkserve").split(","):
        message = f"VLLM_PLUGINS={env['VLLM_PLUGINS']} would turn off the recipe's mods"
        yield error("mods-disabled", message, "Add sparkserve to that list, or remove it.")


def check_variables(
    variables: Variables, resolved: Resolved, table: FlagTable, also_read: Collection[str] = ()
) -> Iterator[Finding]:
    """Apply the rules for variables. `also_read` are those that a mod or an image's own command reads."""
    overruled = resolved.engine_variables.keys() - variables.of_user.keys()
    entries = {name: entry for name, entry in resolved.entries.items() if name not in overruled}
    in_force, arch = {**variables.of_recipe, **entries}, rules.ARCH_VARIABLE
    yield from rules.check_not_empty(in_force.values(), resolved.settings.ALLOW_EMPTY_ENV)
    yield from rules.check_arch(in_force.get(arch))
    yield from rules.check_shell_only(in_force.values())
    if arch in variables.of_recipe:
        yield from rules.check_arch(variables.of_recipe[arch])
    yield from rules.check_engine_variables(variables.merged.values(), table, also_read)


def check_meant_as_settings(
    recipe_name: str, variables: Variables, resolved: Resolved, table: FlagTable, also_read: Collection[str]
) -> Iterator[Finding]:
    """Warn of each of the user's variables that is another recipe's setting, or a misspelt one."""
    for name, entry in variables.of_user.items():
        if entry.inherited or is_forwarded(entry) or name in also_read or name in variables.of_recipe:
            continue
        if not name.startswith(rules.ENGINE_PREFIXES) and any(
            name in other.settings for other in shipped_recipes()
        ):
            yield unused_setting(recipe_name, entry)
        elif misspelt := rules.check_spelling(entry, resolved.names, table):
            yield misspelt


def unused_setting(recipe_name: str, entry: Entry) -> Finding:
    fix = "Nothing, if it is meant for another recipe. Otherwise remove it."
    return warning("unused-setting", f"{recipe_name} does not use {entry}", fix)
