"""`sparkserve source`: other people's catalogues, and the questions that `run` asks about them."""

import argparse

from sparkserve.base.entries import hide_logins
from sparkserve.base.findings import Finding, Refusal, refuse
from sparkserve.cli.output import (
    agrees,
    is_interactive,
    print_findings,
    print_json,
    print_table,
    printable,
    say,
)
from sparkserve.plan.launch import Plan
from sparkserve.plan.request import Request
from sparkserve.recipes.script_mods import source_for
from sparkserve.recipes.search import is_recipe
from sparkserve.recipes.sources import fetch
from sparkserve.recipes.sources.scripts import new_scripts
from sparkserve.recipes.sources.store import WELL_KNOWN, Source, read_source, source_names, tree_of

_EXAMPLES = """\
examples:
  sparkserve source add official               # sparkrun's registry
  sparkserve source add mine ~/my-recipes      # any git repository
  sparkserve search qwen
  sparkserve run @official/RECIPE
  sparkserve source update                     # nothing else moves a source"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, _EXAMPLES
    actions = parser.add_subparsers(metavar="ACTION")
    parser.set_defaults(action=_list, json=False)

    add = actions.add_parser("add", help="fetch a repository of recipes, and hold it at today's commit")
    add.add_argument("name", metavar="NAME", help="its recipes become @NAME/RECIPE")
    add.add_argument("url", nargs="?", metavar="GIT_URL", help=f"not needed for {', '.join(WELL_KNOWN)}")
    add.set_defaults(action=_add)

    update = actions.add_parser("update", help="move to the newest commit, and say what changed")
    update.add_argument("names", nargs="*", metavar="SOURCE", help="default: all")
    update.set_defaults(action=_update, usage_error=update.error)
    for action in (add, update):
        action.add_argument(
            "--ref", help="follow this branch or tag, or stay at this commit; HEAD is the default"
        )

    listing = actions.add_parser("list", help="show each source and its commit")
    listing.add_argument("--json", action="store_true", help="print the sources as JSON")

    remove = actions.add_parser("remove", help="delete a source's files")
    remove.add_argument("name", metavar="SOURCE")
    remove.set_defaults(action=_remove)


def execute(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _recipes(source: Source) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in source.tree.recipes().items() if is_recipe(path)}


def _add(args: argparse.Namespace) -> int:
    source = fetch.add_source(args.name.removeprefix("@"), args.url, args.ref)
    say(
        f"Added {source.tree}. `sparkserve search @{source.name}` lists its recipes: {len(_recipes(source))}."
    )
    return 0


def _update(args: argparse.Namespace) -> int:
    if args.ref and len(args.names) != 1:
        args.usage_error("--ref needs the name of one source")
    failures: list[Finding] = []
    if not (names := args.names or source_names()):
        say("There is no source. `sparkserve source add` adds one.")
    for name in names:
        try:
            _print_changes(*fetch.update_source(name.removeprefix("@"), args.ref))
        except Refusal as refusal:
            failures += refusal.findings
    print_findings(failures)
    return int(bool(failures))


def _print_changes(old: Source, new: Source) -> None:
    if old.tree == new.tree:
        print(f"{new.name} stays at {new.tree.commit}", flush=True)
        return
    print(f"{new.name} moved from {old.tree.commit} to {new.tree.commit}")
    before, after = _recipes(old), _recipes(new)
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            change = "added" if name not in before else "removed" if name not in after else "changed"
            print(f"  {change:<8} @{new.name}/{name}", flush=True)


def _list(args: argparse.Namespace) -> int:
    rows = [
        {
            "name": source.name,
            "commit": source.tree.commit,
            "ref": source.ref,
            "recipes": sum(map(is_recipe, tree_of(source.name).recipes().values())),
            "url": hide_logins(source.url),
        }
        for source in map(read_source, source_names())
    ]
    if args.json:
        print_json(rows)
    elif rows:
        cells = [[printable("HEAD" if cell is None else str(cell)) for cell in row.values()] for row in rows]
        print_table(("Source", "Commit", "Follows", "Recipes", "Address"), cells)
    else:
        say("There is no source. `sparkserve source add` adds one.")
    return 0


def _remove(args: argparse.Namespace) -> int:
    fetch.remove_source(name := args.name.removeprefix("@"))
    say(f"Removed the source {name}.")
    return 0


def offer_sources(request: Request, plan: Plan) -> bool:
    """On a terminal, offer the source in which sparkrun would find a missing mod. True if one was added."""
    if not (
        plan.launch and any(finding.code == "missing-mod" for finding in plan.findings) and is_interactive()
    ):
        return False
    wanted = {source_for(mod, request.folder) for mod in plan.launch.recipe.script_mods}
    question = "A mod is missing, which sparkrun takes from {}. Add that as a source?"
    agreed = [name for name, url in WELL_KNOWN.items() if name in wanted and agrees(question.format(url))]
    for name in agreed:
        say(f"Added {fetch.add_source(name).tree}.")
    return bool(agreed)


def ask_about_scripts(plan: Plan) -> None:
    """On a terminal, give the user the time to read each script from a source that has not run yet."""
    if not (is_interactive() and (scripts := new_scripts(plan.accepted().recipe.script_mods))):
        return
    print_findings(script.finding for script in scripts)
    if not agrees("Run it?" if len(scripts) == 1 else "Run them?"):
        raise refuse("new-script", "nothing was run or changed", "Answer y, or pass --skip-mods all.")
    for script in scripts:
        script.mark_named()
