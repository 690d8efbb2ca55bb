"""Take a model's name for a recipe's: describe the model, refuse what vLLM lacks, and write its recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from sparkserve.base.console import Say
from sparkserve.base.entries import clip
from sparkserve.base.findings import Finding, Refusal, refuse, warning
from sparkserve.base.yamlfile import load_yaml
from sparkserve.models.description import Description, describe, downloaded, fetch_newest, of_folder
from sparkserve.models.kv_cache import UnknownLayout, cache_of
from sparkserve.models.recipe import Line, recipe_lines, recipe_text
from sparkserve.models.table import model_table
from sparkserve.plan.request import Request
from sparkserve.recipes.catalogue import LoadedRecipe, parse_recipe
from sparkserve.recipes.listing import summaries
from sparkserve.recipes.locations import check_model_folder
from sparkserve.recipes.model_names import NamedModel, named_model
from sparkserve.settings.resolve import Resolved, resolve_settings
from sparkserve.weights.source import Weights, is_offline

Reach = Literal["cache", "cache-first", "hub", "newest"]
"""Where a description may come from. `hub` keeps to a commit that is downloaded, and `newest` does not."""

_SAFETENSORS = "Name the repository that has the model as safetensors, such as its FP8 or NVFP4 copy."


def model_in(request: Request, reference: str | None) -> NamedModel | None:
    """The model that a request names in place of a recipe. With no `reference`, RECIPE may name one."""
    if request.loaded is not None or not any(each.code == "unknown-recipe" for each in request.findings):
        return None
    return named_model(reference or settings_of(request).settings.RECIPE or "")


def settings_of(request: Request) -> Resolved:
    return resolve_settings(request.entries, request.inherited)


def with_model_recipe(
    request: Request, reference: str | None, *, reach: Reach = "hub", report: Say | None = None
) -> Request:
    """Give a request that names a model the recipe made for it. Any other is returned as it is.

    `report` is told each choice, with its reason.
    """
    if (named := model_in(request, reference)) is None:
        return request
    others = [finding for finding in request.findings if finding.code != "unknown-recipe"]
    resolved = settings_of(request)
    settings = resolved.settings
    listed = len((settings.CLUSTER_NODES or "").split(","))
    try:
        model = find_model(named, resolved.host_env, reach)
        lines = choose(model, request.name, cpu=settings.RECIPE_DEVICE == "cpu", nodes=range(1, listed + 1))
        loaded = as_recipe(lines, model, request.name)
    except Refusal as refusal:
        return replace(request, findings=[*others, *_in_catalogue(named), *refusal.findings])
    if report:
        chosen = (f"  {line}" for line in lines if line.reason)
        report("\n".join([f"{model.name} has no recipe, so sparkserve chose:", *chosen]))
    return replace(request, loaded=loaded, findings=[*others, *_in_catalogue(named)])


def find_model(named: NamedModel, env: Mapping[str, str], reach: Reach) -> Description:
    if named.gguf_file:
        message = f"{named.repo}:{named.gguf_file} picks a GGUF file, which the locked vLLM cannot load"
        raise refuse("model-format", message, _SAFETENSORS)
    if named.is_folder:
        if problems := list(check_model_folder(Path(named.repo), clip(named.repo), "")):
            raise Refusal(*problems)
        return of_folder(Path(named.repo))
    weights = Weights(named.repo, named.revision)
    if reach == "newest" and not is_offline(env):
        return fetch_newest(weights, env)
    model = downloaded(weights, env) or describe(weights, env, online=reach == "hub")
    if model is None and reach == "cache-first":
        model = describe(weights, env, online=True)
    if model is None:
        cause = "HF_HUB_OFFLINE is set" if is_offline(env) else "a dry run opens no connection"
        raise refuse(
            "model-not-cached",
            f"{named.repo} is no recipe, its configuration as a model is not cached, and {cause}",
            f"Run `sparkserve fit {named.repo}` once with the Hub in reach. It fetches no weights.",
        )
    return model


def choose(model: Description, name: str, *, cpu: bool, nodes: Sequence[int]) -> list[Line]:
    """The lines of the model's recipe. Refuses a model that no recipe of this kind can serve."""
    require_servable(model)
    if not model.weights_bytes:
        raise refuse("model-format", f"{model.name} holds no weights that vLLM can load", _SAFETENSORS)
    if cpu and (lacking := _beyond_cpu(model)):
        message = f"{model.name} has {lacking}, which the CPU engine cannot run"
        raise refuse("needs-gpu", message, "Serve it on a Spark, without --cpu.")
    return recipe_lines(model, name, cpu=cpu, nodes=nodes)


def as_recipe(lines: Sequence[Line], model: Description, name: str) -> LoadedRecipe:
    return parse_recipe(load_yaml(recipe_text(lines), f"`sparkserve new {model.name}`"), name)


def require_config(model: Description) -> None:
    """Refuse a repository or a folder that is not a model in Transformers' layout."""
    if any(entry.path.endswith(".gguf") for entry in model.files) and not model.weight_files:
        message = f"{model.name} has only GGUF weights, which the locked vLLM cannot load"
        raise refuse("model-format", message, _SAFETENSORS)
    if model.has("config.json"):
        return
    if model.has("adapter_config.json"):
        fix = "Run its base model, with --enable-lora --lora-modules NAME=FOLDER."
        raise refuse("model-format", f"{model.name} is an adapter, and not a whole model", fix)
    fix = "Write its recipe by hand." if model.has("params.json") else _SAFETENSORS
    raise refuse("model-format", f"{model.name} has no config.json to choose its flags from", fix)


def require_servable(model: Description) -> None:
    """Refuse a format or an architecture that the locked vLLM lacks."""
    require_config(model)
    table, architecture = model_table(), clip(model.config.architecture or "", 100)
    if not architecture:
        message = f"the config.json of {model.name} names no architecture, so vLLM cannot choose its code"
        raise refuse("unknown-architecture", message, "Name a language model in Transformers' format.")
    if model.task is None:
        fix = "Write a recipe with a newer vLLM's `image`, or with `model-impl: transformers` in its `args`."
        if last := table.removed.get(architecture):
            fix = f"vLLM {last} was the last to have it. Name that image in a recipe (`image:`)."
        message = f"{model.name} is a {architecture!r}, which vLLM {table.vllm} lacks"
        raise refuse("unknown-architecture", message, fix)
    if model.task == "transcribe":
        message = f"{model.name} only transcribes speech, and the supervisor cannot tell when that is ready"
        raise refuse("model-format", message, "Serve it with vLLM alone.")
    if model.task == "draft":
        fix = "Run the model that it drafts for, and name it in --speculative-config."
        raise refuse("model-needs-recipe", f"{model.name} is a drafter, which cannot serve alone", fix)
    causal = model.config.implementation and model.config.implementation.task == "generate"
    if causal and "rerank" in Path(model.name).name.lower():
        message = f"{model.name} ranks through a prompt of its own, which its configuration does not give"
        fix = "Write its recipe from the `vllm serve` line of its model card: `sparkserve convert -`."
        raise refuse("model-needs-recipe", message, fix)


def _beyond_cpu(model: Description) -> str | None:
    if model.config.quantization or model.has("hf_quant_config.json"):
        return "quantized weights"
    try:
        kind = cache_of(model.config).kind
    except UnknownLayout:
        return None  # the engine says so at the start of its boot, if it lacks this layout
    return f"{kind} attention" if kind in ("latent", "linear") else None


def _in_catalogue(named: NamedModel) -> list[Finding]:
    names = [each.name for each in summaries()[0] if each.recipe.model.repo == named.repo]
    if not names:
        return []
    message = f"the catalogue has {named.repo} with flags chosen for it, as {', '.join(names)}"
    return [warning("has-recipe", message, f"Prefer `sparkserve run {names[0]}`.")]
