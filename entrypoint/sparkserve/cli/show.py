"""`sparkserve show`: each setting of a recipe, with its value, its source and its meaning."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from sparkserve.base.entries import shown
from sparkserve.base.findings import Refusal
from sparkserve.cli.options import add_settings_options, request_from
from sparkserve.cli.output import print_findings, print_json, print_table, printable
from sparkserve.engines.known import ENGINES
from sparkserve.flags.values import as_text
from sparkserve.models.checks import with_model_checks
from sparkserve.plan.arguments import GENERAL_FLAGS
from sparkserve.plan.launch import NodePlan, flag_values
from sparkserve.plan.planner import make_plan
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.kept import kept_file
from sparkserve.recipes.schema import Setting
from sparkserve.settings.general import FLAG_SETTINGS
from sparkserve.settings.meanings import FIELDS, meaning_of
from sparkserve.settings.resolve import Resolved, resolve_settings

_FLAGS = FLAG_SETTINGS | {name: flag for flag, name in GENERAL_FLAGS.items() if flag in ("--host", "--port")}
_DEFAULT = "the default"


@dataclass(frozen=True)
class Row:
    name: str
    value: str | None
    source: str
    meaning: str | None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="a name or a path (default: RECIPE in .env)"
    )
    parser.add_argument("--all", action="store_true", help="also the general settings that nobody has set")
    parser.add_argument("--json", action="store_true", help="print the settings as JSON")
    add_settings_options(parser)


def execute(args: argparse.Namespace) -> int:
    request = replace(request_from(args, args.recipe), assume_nodes=True)
    if (loaded := request.loaded) is None:
        raise Refusal(*request.findings)
    plan = with_model_checks(make_plan(request))
    node = plan.launch.nodes[0] if plan.launch else None
    resolved = resolve_settings(request.entries, request.inherited, loaded.recipe.settings)
    names = [
        *loaded.recipe.settings,
        *_FLAGS,
        *(name for name in FIELDS if args.all or name in resolved.given),
    ]
    settings = [_setting(name, loaded, resolved, node) for name in dict.fromkeys(names) if name != "RECIPE"]
    variables = list(_variables(loaded, resolved, node))
    about = {
        "recipe": plan.name,
        "description": loaded.recipe.description,
        "model": shown("", loaded.recipe.model.repo),
        "file": str(loaded.path) if loaded.path else None,
        "kept_in": str(kept_file(plan.name, request.folder)),
    }
    if args.json:
        rows = {"settings": list(map(asdict, settings)), "variables": list(map(asdict, variables))}
        print_json({**about, **rows, "findings": [finding.as_json() for finding in plan.findings]})
    else:
        for label, text in about.items():
            if text:
                print(f"{label.replace('_', ' ').capitalize() + ':':<13}{printable(text)}")
        _print("Setting", settings)
        _print("Variable", variables)
    print_findings(plan.findings)
    return 0 if plan.ok else 1


def _print(title: str, rows: list[Row]) -> None:
    cells = [[printable(text or "-") for text in asdict(row).values()] for row in rows]
    if cells:
        print()
        columns = 4 if any(row.meaning for row in rows) else 3
        print_table((title, "Value", "Source", "Meaning")[:columns], [row[:columns] for row in cells])


def _setting(name: str, loaded: LoadedRecipe, resolved: Resolved, node: NodePlan | None) -> Row:
    declared = loaded.recipe.setting(name) if name in loaded.recipe.settings else None
    flag = _FLAGS.get(name)
    written = [key for key in loaded.recipe.args if flag == f"--{key.replace('_', '-')}"]
    value: str | None
    if entry := resolved.given.get(name):
        value, source = entry.value.strip(), entry.origin
    elif declared:
        value, source = as_text(declared.default), loaded.document.where("settings", name)
    elif flag and written:
        value, source = _planned(flag, node), loaded.document.where("args", written[0])
    elif flag:
        value = _planned(flag, node)
        source = _DEFAULT if value else f"left to {ENGINES[loaded.recipe.engine].title}"
    else:
        value, source = None if FIELDS[name].default is None else as_text(FIELDS[name].default), _DEFAULT
    return Row(name, value and shown(name, value), source, _meaning(name, declared))


def _planned(flag: str, node: NodePlan | None) -> str | None:
    """The flag's values in the command."""
    return (" ".join(flag_values(node.argv, flag)) or None) if node else None


def _meaning(name: str, declared: Setting | None) -> str | None:
    parts = [(declared and declared.description) or meaning_of(name)]
    if declared and declared.choices:
        parts.append(f"One of {', '.join(map(as_text, declared.choices))}.")
    for words, bound in (("At least", declared.minimum), ("At most", declared.maximum)) if declared else ():
        parts.append(None if bound is None else f"{words} {bound:.15g}.")
    return " ".join(f"{part.removesuffix('.')}." for part in parts if part) or None


def _variables(loaded: LoadedRecipe, resolved: Resolved, node: NodePlan | None) -> Iterator[Row]:
    """Those that the recipe or the user gives the engine."""
    of_user = {name: entry for name, entry in resolved.engine_variables.items() if not entry.inherited}
    for name in dict.fromkeys((*loaded.recipe.env, *of_user)):
        if node and name in node.env:
            entry = resolved.engine_variables.get(name)
            overrides = entry is not None and entry.value == node.env[name]
            source = entry.origin if entry and overrides else loaded.document.where("env", name)
            yield Row(name, shown(name, node.env[name]), source, None)
