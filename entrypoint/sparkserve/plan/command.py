"""The engine's flags for one launch, from all their sources, with the secrets taken out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sparkserve.base.findings import Finding, error, warning
from sparkserve.flags.words import SECRET_FLAGS, FlagSource
from sparkserve.plan import sizes
from sparkserve.plan.adapt import AdaptedRecipe
from sparkserve.plan.arguments import GENERAL_FLAGS, Arguments
from sparkserve.plan.optional_drafter import without_unasked_drafter
from sparkserve.plan.pitfalls import is_deepseek_v4
from sparkserve.plan.request import Request
from sparkserve.recipes.foreign.translate import EXECUTOR, ON_NATIVE_EXECUTOR
from sparkserve.recipes.settings import RecipeValues
from sparkserve.settings.general import Settings

KEY_MIDDLEWARE = "sparkserve.container.access.RequireApiKey"
_SHARE_SETTING = "GPU_MEMORY_UTILIZATION"
_CACHE = "--kv-cache-dtype"
_PIECES = "--long-prefill-token-threshold"


@dataclass(frozen=True)
class Command:
    """The flags, and the secrets that travel in the environment: anyone can read a command line."""

    arguments: Arguments
    secrets: Mapping[str, str] = field(repr=False)
    findings: tuple[Finding, ...]


def build_command(
    request: Request, adapted: AdaptedRecipe, settings: Settings, values: RecipeValues
) -> Command:
    written = _recipes_flags(request, adapted, settings, values)
    of_recipe, of_drafter = without_unasked_drafter(written, values, adapted.given)
    with_users = _with_users_flags(of_recipe, request, adapted, settings, values)
    runnable, of_ray = _without_ray(with_users) if adapted.drops_ray else (with_users, [])
    stock, of_cache = _with_stock_cache_name(runnable)
    sized, of_share = _with_share_settled(stock, _own_share(of_recipe, adapted, values), settings, values)
    secrets, of_secrets = _secrets(sized, settings)
    public = _without_needless_threshold(sized).without(*SECRET_FLAGS)
    # An engine that starts through a module of ours gets the check there.
    by_flag = "VLLM_API_KEY" in secrets and not adapted.table.engine.module
    guarded = _with_key_check(public) if by_flag else public
    return Command(guarded, secrets, (*of_drafter, *of_ray, *of_cache, *of_share, *of_secrets))


def _recipes_flags(
    request: Request, adapted: AdaptedRecipe, settings: Settings, values: RecipeValues
) -> Arguments:
    model, where = adapted.loaded.recipe.model, adapted.loaded.document.where
    arguments = Arguments(adapted.loaded, adapted.table, request.folder)
    if settings.MODEL_PATH:
        arguments.put("--served-model-name", model.repo, where("model", "repo"), FlagSource.RECIPE)
    elif model.revision:
        arguments.put("--revision", model.revision, where("model", "revision"), FlagSource.RECIPE)
    arguments.add_recipe(values.context)
    for switch in adapted.table.engine.switches:
        arguments.put(switch, True, "the default", FlagSource.DEFAULT)
    return arguments


def _with_users_flags(
    of_recipe: Arguments, request: Request, adapted: AdaptedRecipe, settings: Settings, values: RecipeValues
) -> Arguments:
    """Add the settings, then EXTRA_VLLM_ARGS, then the words after `--`."""
    arguments = of_recipe.copy()
    arguments.add_settings(values.values, values.from_user)
    if adapted.loaded.recipe.device == "gpu" and not arguments.flags.keys() & {
        sizes.SHARE,
        sizes.SHARE_IN_GB,
    }:
        arguments.put(sizes.SHARE, sizes.DEFAULT_SHARE, "the default", FlagSource.DEFAULT)
    for flag, value in (("--host", settings.BIND_ADDRESS), ("--port", settings.PORT)):
        if entry := adapted.given.get(GENERAL_FLAGS[flag]):
            arguments.put(flag, value, f"{entry.name}, {entry.origin}", FlagSource.SETTING)
        elif flag not in arguments.flags:
            arguments.put(flag, value, "the default", FlagSource.DEFAULT)
    if extra := adapted.given.get("EXTRA_VLLM_ARGS"):
        arguments.add_extra(extra)
    arguments.add_passthrough(request.passthrough)
    return arguments


def _without_ray(arguments: Arguments) -> tuple[Arguments, list[Finding]]:
    if arguments.value(EXECUTOR) != "ray":
        return arguments, []
    message = f"{arguments.flags[EXECUTOR]} is left out"
    return arguments.without(EXECUTOR), [warning("no-ray", message, ON_NATIVE_EXECUTOR)]


def _with_stock_cache_name(arguments: Arguments) -> tuple[Arguments, list[Finding]]:
    """On our image, read the forks' name for DeepSeek-V4's cache as the FP8 record that it stands for."""
    ours = arguments.loaded.recipe.image is None
    if not (ours and arguments.value(_CACHE) == "nvfp4_ds_mla" and is_deepseek_v4(arguments)):
        return arguments, []
    argument, renamed = arguments.flags[_CACHE], arguments.copy()
    renamed.flags[_CACHE] = replace(argument, values=("fp8",))
    message = f"{argument} ({argument.origin}) runs as fp8"
    fix = "Nothing: the community's recipes store the same 584-byte FP8 record under that name."
    return renamed, [warning("cache-renamed", message, fix)]


def _without_needless_threshold(arguments: Arguments) -> Arguments:
    """Drop the recipe's cap on a prompt's pieces where the context is shorter, which vLLM would refuse."""
    context, cap = arguments.value("--max-model-len"), arguments.value(_PIECES)
    needless = context and cap and 0 < context < cap and _PIECES not in arguments.from_user
    return arguments.without(_PIECES) if needless else arguments


def _own_share(of_recipe: Arguments, adapted: AdaptedRecipe, values: RecipeValues) -> float | None:
    """The memory share that the recipe's author chose."""
    recipe = adapted.loaded.recipe
    if _SHARE_SETTING in recipe.settings:
        default = recipe.setting(_SHARE_SETTING).default
        return default if isinstance(default, int | float) else None
    if adapted.written_share is not None and _SHARE_SETTING in values.from_user:
        return adapted.written_share
    share: float | None = of_recipe.value(sizes.SHARE)
    return share


def _with_share_settled(
    arguments: Arguments, own_share: float | None, settings: Settings, values: RecipeValues
) -> tuple[Arguments, list[Finding]]:
    """Check the memory share, and drop it where the user gave gigabytes or the recipe runs on a CPU."""
    if sizes.SHARE_IN_GB in arguments.from_user and sizes.SHARE not in arguments.from_user:
        arguments = arguments.without(sizes.SHARE)
    findings = list(sizes.check_share(arguments, own_share, settings.ALLOW_HIGH_MEMORY))
    if arguments.loaded.recipe.device == "cpu" and _SHARE_SETTING in values.from_user:
        arguments = arguments.without(sizes.SHARE)
    return arguments, findings


def _secrets(arguments: Arguments, settings: Settings) -> tuple[dict[str, str], list[Finding]]:
    """The secrets by vLLM's names for them: the user's flag, else the setting, else the recipe's flag."""
    given = {"API_KEY": settings.API_KEY, "HF_TOKEN": settings.HF_TOKEN}
    secrets = {name: value.get_secret_value() for name, value in given.items() if value}
    findings = []
    for flag, name in SECRET_FLAGS.items():
        if (argument := arguments.flags.get(flag)) is None or not argument.values:
            continue
        if len(argument.values) > 1:
            message = f"{flag} has several values ({argument.origin})"
            findings.append(error("bad-value", message, f"Set {name}."))
        if flag in arguments.from_user or name not in secrets:
            secrets[name] = argument.values[0]
    if "API_KEY" in secrets:
        if len(secrets["API_KEY"]) < 8 and arguments.value("--host") not in ("127.0.0.1", "::1", "localhost"):
            fix = "Set API_KEY to the output of `openssl rand -hex 16`."
            findings.append(warning("short-key", "the key has under 8 characters, and is easy to guess", fix))
        secrets["VLLM_API_KEY"] = secrets.pop("API_KEY")
    return secrets, findings


def _with_key_check(arguments: Arguments) -> Arguments:
    others = arguments.flags["--middleware"].values if "--middleware" in arguments.flags else ()
    guarded = arguments.copy()
    guarded.put("--middleware", [*others, KEY_MIDDLEWARE], "API_KEY", FlagSource.KEY_CHECK)
    return guarded
