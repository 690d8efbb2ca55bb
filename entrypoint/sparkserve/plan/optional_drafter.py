"""Lets a drafter that the user has not asked for give way to the settings that it would spoil."""

from collections.abc import Mapping

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, warning
from sparkserve.plan.arguments import Arguments
from sparkserve.plan.sizes import SPECULATION
from sparkserve.recipes.settings import RecipeValues
from sparkserve.recipes.templates import names_in

_SHARE = "GPU_MEMORY_UTILIZATION"


def without_unasked_drafter(
    of_recipe: Arguments, values: RecipeValues, given: Mapping[str, Entry]
) -> tuple[Arguments, list[Finding]]:
    """Drop an optional drafter's flag if the user gives less memory, or a speculation of their own."""
    recipe = of_recipe.loaded.recipe
    if not (recipe.drafter and recipe.drafter.optional and SPECULATION in of_recipe.flags):
        return of_recipe, []
    switches = sorted(names_in(recipe.args.get(SPECULATION[2:])) & recipe.settings.keys())
    if values.from_user.keys() & switches:
        return of_recipe, []
    if (extra := given.get("EXTRA_VLLM_ARGS")) and of_recipe.is_in_extra(SPECULATION, extra):
        return of_recipe.without(SPECULATION), []
    share, own = (
        values.values.get(_SHARE),
        recipe.setting(_SHARE).default if _SHARE in recipe.settings else None,
    )
    if not (isinstance(share, float) and isinstance(own, float) and share < own):
        return of_recipe, []
    found = f"{_SHARE} is {share:g} ({values.from_user[_SHARE].origin})"
    message = (
        f"Serving without the drafter, more slowly: {found}, and the recipe counts on {own:g} to hold it"
    )
    insist = f", or set {' or '.join(switches)} to decide for yourself" if switches else ""
    fix = f"Remove {_SHARE}{insist}."
    return of_recipe.without(SPECULATION), [warning("drafter-left-out", message, fix)]
