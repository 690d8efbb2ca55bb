"""The engine's environment: the recipe's variables, the user's over them, and the checks on both."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from sparkserve.base.entries import Entry, Source, clip
from sparkserve.base.findings import Finding, Refusal, error, warning
from sparkserve.engines.vllm import VLLM
from sparkserve.flags.table import FlagTable
from sparkserve.flags.values import as_text
from sparkserve.plan.adapt import AdaptedRecipe, shipped_recipes
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.templates import render
from sparkserve.settings import rules
from sparkserve.settings.eugr import is_forwarded
from sparkserve.settings.foreign_names import check_foreign_name
from sparkserve.settings.general import Settings
from sparkserve.settings.library_values import check_library_values
from sparkserve.settings.resolve import Resolved

MAX_LAUNCH_BYTES = 131_072
"""Linux allows one variable this much, and the whole launch reaches the entrypoint in one."""
DEFAULT_ENV = VLLM.default_env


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
            as_number = isinstance(value, bool) and not name.startswith("OMP_")  # OpenMP takes only the words
            text = as_text(int(value) if as_number else value)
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
    """The environment that every node's engine gets."""
    env = {**adapted.table.engine.default_env, **adapted.default_env}
    env |= {name: entry.value for name, entry in variables.merged.items()}
    if settings.ALLOW_LOCK_DRIFT:
        env["ALLOW_LOCK_DRIFT"] = "1"
    if mods := adapted.loaded.recipe.mods:
        env["SPARKSERVE_MODS"] = ",".join(mods)
    return dict(sorted({**env, **secrets}.items()))


def _flag_so_far(flag: str, word: str) -> str:
    return word.partition("=")[0] if word.startswith("--") else flag


def check_process_limits(argv: Sequence[str], env: Mapping[str, str]) -> Iterator[Finding]:
    """Refuse what no process can be given."""
    flags = accumulate(argv, _flag_so_far)
    parts = [*zip(flags, argv, strict=True), *((name, f"{name}={value}") for name, value in env.items())]
    sizes = [(len(text.encode(errors="replace")), name) for name, text in parts]
    if (total := sum(size for size, _ in sizes)) > MAX_LAUNCH_BYTES:
        size, name = max(sizes)
        message = (
            f"the flags and variables take {total:,} bytes, of which {clip(name, 80)} takes {size:,}; "
            f"the limit is {MAX_LAUNCH_BYTES:,}"
        )
        yield error(
            "value-too-large", message, "Put a long text, such as a template, in a file and name that."
        )
    for name, text in parts:
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
            message = f"{clip(name, 80)} holds a NUL or half a character, which no process can be given"
            yield error("bad-value", message, "In YAML, put text that holds a \\ in single quotes.")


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
    yield from rules.check_folders(entries.values())
    yield from check_library_values(variables.merged.values())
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
        if foreign := check_foreign_name(entry, table):
            yield foreign
        elif not name.startswith(rules.ENGINE_PREFIXES) and any(
            name in other.settings for other in shipped_recipes()
        ):
            yield unused_setting(recipe_name, entry)
        elif misspelt := rules.check_spelling(entry, resolved.names, table):
            yield misspelt
        elif entry.source is Source.ENV_FILE and not entry.blank and not rules.has_known_reader(name, table):
            message = f"{entry} is not a setting, and nothing in the engine is known to read it"
            fix = "Remove it, unless a plugin reads it: then list it under the recipe's `env`."
            yield warning("unknown-env", message, fix)


def unused_setting(recipe_name: str, entry: Entry) -> Finding:
    fix = "Nothing, if it is meant for another recipe. Otherwise remove it."
    return warning("unused-setting", f"{recipe_name} does not use {entry}", fix)
