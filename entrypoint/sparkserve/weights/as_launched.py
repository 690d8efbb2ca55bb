"""Check a checkpoint against the command that is to load it. The launcher and the container both do."""

from collections.abc import Sequence
from pathlib import Path

from sparkserve.base.findings import Finding
from sparkserve.flags.table import locked_table
from sparkserve.plan.launch import flag_value, json_flag
from sparkserve.plan.pitfalls import provided
from sparkserve.recipes.mods import known_mods
from sparkserve.recipes.schema import Recipe
from sparkserve.weights.needs import memory_budget
from sparkserve.weights.preflight import check_checkpoint


def check_as_launched(folder: Path, recipe: Recipe, argv: Sequence[str], nodes: int) -> list[Finding]:
    """Find what would keep this command, with the recipe's mods, from loading the model in `folder`."""
    return check_checkpoint(
        folder,
        quantizations=known_quantizations(recipe),
        quantization=flag_value(argv, "--quantization"),
        hf_overrides=json_flag(argv, "--hf-overrides"),
        budget=memory_budget(recipe, argv, nodes),
        mods=[known_mods()[name] for name in recipe.mods],
    )


def known_quantizations(recipe: Recipe) -> list[str] | None:
    """The methods that the locked vLLM has with the recipe's mods. None for another vLLM."""
    flag = locked_table().spellings["--quantization"]
    mods = [known_mods()[name] for name in recipe.mods]
    return None if recipe.needs_container else [*flag.names, *provided(mods, flag.name)]
