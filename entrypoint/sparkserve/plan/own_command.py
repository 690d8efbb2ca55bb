"""Recipes that keep an image's own command. Every setting reaches it, is enforced outside it, or is refused.

Such a recipe's `args` only describe what the command passes to vLLM, and its `env` carries the settings.
"""

from collections.abc import Mapping

from sparkserve.base.entries import Entry
from sparkserve.base.findings import Finding, error
from sparkserve.flags.words import Argument, FlagSource
from sparkserve.plan.arguments import SETTING_OF, Arguments
from sparkserve.plan.sizes import SHARE
from sparkserve.recipes.schema import Image
from sparkserve.recipes.templates import names_in

_ADDRESS = ("--host", "--port")


def own_command(
    image: Image, arguments: Arguments, model_path: str | None, user_env: Mapping[str, Entry]
) -> tuple[tuple[str, ...], list[Finding]]:
    recipe, name = arguments.loaded.recipe, arguments.loaded.name
    carried = names_in(list(recipe.env.values()))
    appended: list[Argument] = []
    findings = []
    if model_path:
        message = f"{name} cannot honour MODEL_PATH: its image chooses where the weights lie"
        findings.append(error("not-honoured", message, "Remove the setting, or use a recipe on our image."))
    for variable in user_env.keys() & recipe.env.keys():
        if settings := sorted(names_in(recipe.env[variable]) & set(SETTING_OF.values())):
            message = f"{user_env[variable]} would hide {settings[0]} from the image's command"
            findings.append(error("reserved-env", message, f"Remove it and set {settings[0]}."))
    for flag, argument in arguments.flags.items():
        setting = SETTING_OF.get(flag)
        ours = flag in (*_ADDRESS, "--middleware") or (flag == SHARE and SHARE[2:] not in recipe.args)
        if not (ours or flag in arguments.from_user) or (flag in _ADDRESS and image.port):
            continue
        if flag == "--tensor-parallel-size" and argument.values == ("1",):
            continue  # such a recipe has one node anyway
        as_setting = argument.source is FlagSource.SETTING or flag not in arguments.from_user
        if setting in carried and as_setting and len(argument.values) == 1:
            continue
        if image.takes_args:
            appended.append(argument)
        else:
            findings.append(_refusal(name, argument, setting if setting in carried else None))
    return (*image.command, *arguments.words(appended)), findings


def _refusal(name: str, argument: Argument, setting: str | None) -> Finding:
    if argument.source is FlagSource.KEY_CHECK:
        return error(
            "not-honoured",
            f"{name} cannot honour API_KEY: its image takes no flags, "
            "and vLLM's own check leaves /invocations open",
            "Remove API_KEY and keep BIND_ADDRESS=127.0.0.1, with a proxy in front that checks a key.",
        )
    message = f"{name} cannot honour {argument} ({argument.origin}): its image's command takes no flags"
    return error("not-honoured", message, f"Give {setting} one value instead." if setting else "Remove it.")
