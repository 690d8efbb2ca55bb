"""`sparkserve disk`: what takes disk space, for which recipe, and when it was last used."""

import argparse
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sparkserve.base.console import format_size
from sparkserve.base.findings import Finding, Refusal, has_errors, os_error, refuse
from sparkserve.base.paths import working_folder
from sparkserve.cli.options import add_config_option
from sparkserve.cli.output import (
    agrees,
    is_interactive,
    print_findings,
    print_json,
    print_table,
    printable,
    say,
)
from sparkserve.host.disk.item import Item
from sparkserve.host.disk.survey import Survey, take_survey
from sparkserve.recipes.schema import Recipe
from sparkserve.settings.resolve import read_entries, resolve_settings

_NAMED_RECIPES = 2


def configure(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument("--json", action="store_true", help="print the items as JSON")


def configure_removal(parser: argparse.ArgumentParser) -> None:
    """Add the options of `rm` and `prune`."""
    configure(parser)
    parser.add_argument("--dry-run", action="store_true", help="only list what would be removed")
    parser.add_argument("-y", "--yes", action="store_true", help="remove without asking")


def execute(args: argparse.Namespace) -> int:
    survey = survey_with(args.config)
    findings = [*survey.findings, *survey.unread]
    if args.json:
        items = [_as_json(survey, item) for item in survey.items]
        print_json({"items": items, "findings": [finding.as_json() for finding in findings]})
        return 0
    if survey.items:
        _print_items(survey, survey.items)
    print_findings(findings)
    say(f"{_total(survey.items)} in all. `sparkserve prune --dry-run` lists what no recipe needs.")
    return 0


def survey_with(config: Path | None, more: Mapping[str, Recipe] | None = None) -> Survey:
    entries, findings = read_entries(working_folder(), config)
    if has_errors(findings):  # the file may say where the weights are
        raise Refusal(*findings)
    return take_survey(resolve_settings(entries, os.environ).host_env, more)


def remove_chosen(
    args: argparse.Namespace, look: Callable[[], Survey], choose: Callable[[Survey], list[Item]]
) -> int:
    """List what `choose` picks, ask, and remove it."""
    survey = look()
    items = choose(survey)
    print_findings(survey.findings)
    if items and not args.json:
        _print_items(survey, items)
    removed: list[Item] = []
    problems: list[Finding] = []
    if not items:
        say("There is nothing to remove.")
    elif args.dry_run:
        say(f"Without --dry-run, this removes {_total(items)}.")
    elif args.yes:
        removed, problems = _remove(items)
    elif args.json or not is_interactive():
        raise refuse(
            "not-confirmed", f"nothing was removed: nobody can be asked about {_total(items)}", "Pass --yes."
        )
    elif agrees(f"Remove these {_total(items)}?"):
        # A model may have been started while the question stood.
        shown = {(item.kind, item.name) for item in items}
        removed, problems = _remove([item for item in choose(look()) if (item.kind, item.name) in shown])
    if args.json:
        listed = [_as_json(survey, item) | {"removed": item in removed} for item in items]
        print_json(
            {"items": listed, "findings": [finding.as_json() for finding in (*survey.findings, *problems)]}
        )
    print_findings(problems)
    return int(bool(problems))


def _remove(items: Sequence[Item]) -> tuple[list[Item], list[Finding]]:
    removed, problems = [], list[Finding]()
    for item in items:
        try:
            item.remove()
        except Refusal as refusal:
            problems += refusal.findings
        except OSError as problem:
            problems.append(os_error(problem))
        else:
            removed.append(item)
    say(f"Removed {_total(removed)}.")
    if any(item.kind in ("image", "layer") for item in removed):
        say("Docker's build cache may still hold their files. `docker builder prune` clears all of it.")
    return removed, problems


def _total(items: Sequence[Item]) -> str:
    return format_size(sum(item.size for item in items))


def _print_items(survey: Survey, items: Sequence[Item]) -> None:
    header = ("Kind", "Size", "Last use", "Name", "Recipes", "Spared, as")
    rows = [
        (
            item.kind,
            format_size(item.size),
            _last_use(survey, item),
            printable(item.name),
            _recipes(survey, item),
            item.spared or "",
        )
        for item in items
    ]
    columns = len(header) if any(item.spared for item in items) else -1
    print_table(
        header[:columns], [[cell.replace(f"{Path.home()}/", "~/") for cell in row[:columns]] for row in rows]
    )


def _last_use(survey: Survey, item: Item) -> str:
    if any(survey.users[name].running for name in item.recipes):
        return "now"
    used = survey.last_use(item)
    day = time.strftime("%Y-%m-%d", time.localtime(used or item.changed_at))
    return day if used else f"(made {day})"


def _recipes(survey: Survey, item: Item) -> str:
    names = sorted(item.recipes, key=lambda name: (-(survey.users[name].last_used or 0), name))
    more = f" and {len(names) - _NAMED_RECIPES} more" if len(names) > _NAMED_RECIPES else ""
    return ", ".join(names[:_NAMED_RECIPES]) + more or "-"


def _as_json(survey: Survey, item: Item) -> dict[str, Any]:
    return {
        "kind": item.kind,
        "name": item.name,
        "bytes": item.size,
        "recipes": sorted(item.recipes),
        "last_used": survey.last_use(item),
        "changed_at": item.changed_at,
        "spared": item.spared,
    }
