"""Write a foreign recipe or a pasted command as one of ours, which plans the same command."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from sparkserve.base.findings import Finding, Refusal, has_errors, refuse, warning
from sparkserve.base.paths import working_folder
from sparkserve.base.yamlfile import Dumper, load_yaml
from sparkserve.flags.table import locked_table
from sparkserve.flags.values import JSON_TYPES, MAX_JSON_DEPTH, json_depth
from sparkserve.plan.adapt import on_cpu, without_secrets
from sparkserve.recipes.as_typed import as_typed
from sparkserve.recipes.catalogue import LoadedRecipe, read_foreign
from sparkserve.recipes.foreign.keys import is_foreign, with_includes
from sparkserve.recipes.foreign.pasted import check_size, fenced_blocks, read_pasted
from sparkserve.recipes.foreign.translate import UserChoices
from sparkserve.recipes.mods import CPU_MOD, known_mods
from sparkserve.recipes.schema import Recipe
from sparkserve.recipes.script_mods import locate, mod_name
from sparkserve.recipes.sources.store import tree_holding
from sparkserve.settings.eugr import LAUNCHERS_ENV
from sparkserve.settings.general import FLAG_SETTINGS


def holds_recipe(text: str) -> bool:
    """Whether the text is a recipe of any format, and not a script or prose."""
    try:
        data = load_yaml(text, "").data
    except Refusal:
        return False
    return isinstance(data, dict) and (is_foreign(data) or bool(data.keys() & {"format", "extends"}))


def convert_text(text: str, label: str) -> tuple[str, list[Finding]]:
    """Convert what somebody pasted: a start of vLLM or a foreign recipe, bare or in a post."""
    check_size(text, label)
    path = Path("pasted").absolute()
    for part in (text, *fenced_blocks(text)):
        if holds_recipe(part):
            document = as_typed(load_yaml(part, label))
            if not is_foreign(document.data):
                raise _ours_already(label)
            return convert(read_foreign(with_includes(document, path), path, locked_table(), UserChoices()))
    document, findings = read_pasted(text, label)
    loaded = read_foreign(document, path, locked_table(), UserChoices())
    return convert(replace(loaded, findings=(*findings, *loaded.findings)), supplied={})


def _ours_already(label: str) -> Refusal:
    return refuse("not-foreign", f"{label} is in our format already", "Run it as it is.")


def convert(loaded: LoadedRecipe, supplied: Mapping[str, str] = LAUNCHERS_ENV) -> tuple[str, list[Finding]]:
    """The file's text, and warnings. A command with a defect is refused: its meaning would be a guess.

    `supplied` are the variables that the original's launcher sets.
    """
    if loaded.foreign is None:
        raise _ours_already(loaded.document.label)
    findings = list(loaded.findings)
    if has_errors(findings):
        raise Refusal(*findings)
    recipe = without_secrets(loaded.recipe)
    if secrets := sorted({*loaded.recipe.args, *loaded.recipe.env} - {*recipe.args, *recipe.env}):
        message = f"the secrets in {', '.join(secrets)} are left out"
        findings.append(
            warning("secret-left-out", message, "Put them in .env, as API_KEY, HF_TOKEN or by name.")
        )
    if loaded.foreign.data.get("overrides"):
        nodes = "1 node" if recipe.nodes == 1 else f"{recipe.nodes} nodes"
        message = f"only the `overrides` that hold on {nodes} are written"
        findings.append(warning("key-not-followed", message, "Keep a copy for each other layout."))

    recipe = _with_mods_located(recipe, loaded)
    added = [] if CPU_MOD in recipe.mods else sorted(supplied.keys() - recipe.env.keys())
    notes = "".join(
        f"# {name} is added: eugr's launcher sets it, and so does a run of the original.\n" for name in added
    )
    recipe = (
        on_cpu(recipe, solo=recipe.nodes == 1)
        if CPU_MOD in recipe.mods
        else recipe.model_copy(update={"env": {**supplied, **recipe.env}})
    )
    args = {key: _typed(key, value) for key, value in recipe.args.items()}
    settings = {
        name: args.pop(flag[2:])
        for name, flag in FLAG_SETTINGS.items()
        if isinstance(args.get(flag[2:]), int | float | str)
    }
    data = recipe.model_copy(update={"args": args, "settings": settings}).model_dump(exclude_defaults=True)
    if data.get("image", {}).keys() == {"name"}:
        data["image"] = data["image"]["name"]
    source = " ".join(os.path.basename(loaded.document.label).split())
    return f"# Converted from {source}\n{notes}" + yaml.dump(
        data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=110
    ), findings


def _with_mods_located(recipe: Recipe, loaded: LoadedRecipe) -> Recipe:
    """Give each run.sh mod that is on this machine its full path, since the new file may lie anywhere."""
    ours, scripts = [], []
    for reference in recipe.script_mods:
        found = locate(reference, loaded.path, working_folder()) if loaded.path else None
        if found is None and mod_name(reference) in known_mods():
            ours.append(mod_name(reference))
        elif found and (tree := tree_holding(found)):  # its path changes with each update
            scripts.append(f"@{tree.name}/{found.relative_to(tree.path)}")
        else:
            scripts.append(os.path.normpath(found or reference))
    return recipe.model_copy(update={"mods": ours, "script_mods": scripts})


def _typed(key: str, value: Any) -> Any:
    """Numbers and JSON as YAML, where that gives the same value back."""
    flag = locked_table().spellings.get(f"--{key}")
    if not isinstance(value, str) or "{{" in value or flag is None:
        return value
    if flag.type in ("int", "size", "size-or-auto") and re.fullmatch(r"0|[1-9]\d{0,17}", value):
        return int(value)
    if flag.type == "float" and re.fullmatch(r"\d{1,6}\.\d{1,4}", value):
        return float(value)
    if flag.type in JSON_TYPES and "\\u" not in value and json_depth(value) < MAX_JSON_DEPTH:
        try:
            return parsed if isinstance(parsed := json.loads(value), dict) else value
        except ValueError:
            return value
    return value
