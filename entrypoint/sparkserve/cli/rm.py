"""`sparkserve rm`: remove what only one recipe needs. The recipe's own file and its settings stay."""

import argparse
from functools import cache

from sparkserve.base.findings import Refusal, nearest, refuse
from sparkserve.base.paths import working_folder
from sparkserve.cli.disk import configure_removal, remove_chosen, survey_with
from sparkserve.cli.output import say
from sparkserve.host.disk.item import Item
from sparkserve.host.disk.survey import Survey
from sparkserve.recipes.catalogue import find_recipe, load_recipe, recipe_name
from sparkserve.recipes.model_names import named_model
from sparkserve.recipes.schema import Recipe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe's name or file, or a model's name")
    configure_removal(parser)


def execute(args: argparse.Namespace) -> int:
    name, recipe, say_once = recipe_name(args.recipe), _recipe_of(args.recipe), cache(say)

    def choose(survey: Survey) -> list[Item]:
        if name not in survey.users:
            guess = nearest(name, survey.users)
            fix = (
                f"Did you mean {guess}? " if guess else ""
            ) + "`sparkserve disk` lists what each recipe keeps."
            raise refuse("unknown-recipe", f"no recipe named {name} is known on this machine", fix)
        going, staying = survey.of_recipe(name)
        for item in staying:
            say_once(f"Keeping {item.name}, as {item.spared}.")
        return going

    return remove_chosen(args, lambda: survey_with(args.config, {name: recipe} if recipe else {}), choose)


def _recipe_of(reference: str) -> Recipe | None:
    """Read the recipe if its file is still there. One that has been started is known without it."""
    try:
        return load_recipe(find_recipe(reference, working_folder())).recipe
    except Refusal as refusal:
        if model := named_model(reference):
            return Recipe.model_validate(
                {"format": 1, "model": {"repo": model.repo, "revision": model.revision}}
            )
        if refusal.findings[0].code != "unknown-recipe":
            raise
        return None
