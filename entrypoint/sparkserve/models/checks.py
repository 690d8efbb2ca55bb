"""Checks of a plan against its model's configuration, which need none of the weights."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparkserve.base.console import Say, format_size
from sparkserve.base.findings import Finding, Refusal, error, has_errors, warning
from sparkserve.models import footprint
from sparkserve.models.config import ModelConfig
from sparkserve.models.description import Description
from sparkserve.models.fit import splits
from sparkserve.models.kv_cache import Cache, UnknownLayout, cache_of
from sparkserve.models.table import model_table
from sparkserve.plan.adapt import shipped_recipes
from sparkserve.plan.launch import Launch, Plan, flag_value, json_flag
from sparkserve.plan.sizes import HIGHEST_SAFE_SHARE, SHARE
from sparkserve.recipes.mods import CPU_MOD
from sparkserve.recipes.schema import Weights
from sparkserve.weights.as_launched import known_quantizations
from sparkserve.weights.quantization import check_quantization, mod_providing
from sparkserve.weights.source import is_on

_TENSOR, _PIPELINE = "--tensor-parallel-size", "--pipeline-parallel-size"
_OTHER_CONFIG = ("--hf-config-path", "--config-format", "--rope-scaling")
_OTHER_SIZES = ("--cpu-offload-gb", "--offload-group-size", "--decode-context-parallel-size")
_SKIP = "If these figures are wrong for this model, MEMORY_CHECK=0 skips the check."


def with_model_checks(plan: Plan) -> Plan:
    """Add what the model's configuration shows to an accepted plan. Opens no connection.

    The configuration comes from the model's folder or a cache. Without one, the facts in the recipe are used.
    """
    if plan.launch is None or not plan.ok:
        return plan
    try:
        found = tuple(check_against(plan.launch, footprint.served_model(plan.launch, online=False)))
    except Refusal as refusal:
        found = refusal.findings
    return replace(plan, findings=(*plan.findings, *found))


def check_before_download(launch: Launch, say: Say) -> None:
    """Refuse what the model's configuration rules out, asking the Hub for it if no cache has it.

    Only warnings that `with_model_checks` could not have given are said.
    """
    known = list(check_against(launch, footprint.served_model(launch, online=False)))
    found = (
        known
        if has_errors(known)
        else list(check_against(launch, footprint.served_model(launch, online=True)))
    )
    if has_errors(found):
        raise Refusal(*found)
    for finding in found:
        if finding not in known:
            say(str(finding))


def check_against(launch: Launch, model: Description | None) -> Iterator[Finding]:
    """Check a launch against its model, or without one against the facts that its recipe states."""
    argv, stated = launch.nodes[0].argv, _stated(launch)
    overrides = json_flag(argv, "--hf-overrides")
    if any(flag in argv for flag in _OTHER_CONFIG):
        return
    if model is None or not model.has("config.json"):
        if not launch.settings.MODEL_PATH:
            yield from _check_heads(argv, stated.heads, None)
            yield from _check_context(launch, None if overrides else stated.max_context)
        return
    config = model.config.overridden(overrides)
    if other := _other_architecture(launch, stated, config):
        yield other
        return
    limit = model.max_context(config)
    found = [
        *_check_heads(argv, config.heads, config.shared_kv_heads),
        *_check_context(launch, limit, config),
    ]
    yield from found
    yield from _other_size(launch, stated, config)
    if launch.recipe.needs_container:
        return  # another vLLM has other models, and may lay its memory out differently
    # Any other mod might teach vLLM the model's configuration.
    plain = set(launch.recipe.mods) <= {CPU_MOD, mod_providing(str(config.quantization.get("quant_method")))}
    if plain and config.needs_remote_code and "--trust-remote-code" not in argv:
        yield error(
            "needs-remote-code",
            f"{model.name} can only be loaded by running Python code from its own repository",
            "Read that code, and if you trust it pass --trust-remote-code.",
        )
    known = known_quantizations(launch.recipe)
    requested = flag_value(argv, "--quantization")
    for finding in check_quantization(model.folder, model.config.data, known, requested, overrides):
        yield replace(finding, message=finding.message.replace(str(model.folder), model.name))
    if launch.supervision.memory_check and not found and not any(flag in argv for flag in _OTHER_SIZES):
        yield from _check_memory(launch, model, config, limit)


def _stated(launch: Launch) -> Weights:
    """The recipe's facts about its model, or else those of a shipped recipe for the same repository."""
    own = launch.recipe.model
    if own.architecture or own.heads or own.max_context:
        return own
    return next((other.model for other in shipped_recipes() if other.model.repo == own.repo), own)


def _other_architecture(launch: Launch, stated: Weights, config: ModelConfig) -> Finding | None:
    path, found = launch.settings.MODEL_PATH, config.architecture
    if not (path and found and stated.architecture) or found == stated.architecture:
        return None
    wanted = model_table().find(stated.architecture)
    if wanted and config.implementation and wanted.module == config.implementation.module:
        return None  # such as the same model without its vision tower
    return error(
        "wrong-model",
        f"MODEL_PATH={path} holds a {found[:100]}, and {launch.name} is for a {stated.architecture}",
        f"Remove MODEL_PATH. To serve that folder, run `sparkserve run {path}`.",
    )


def _other_size(launch: Launch, stated: Weights, config: ModelConfig) -> Iterator[Finding]:
    path = launch.settings.MODEL_PATH
    if path and stated.heads and config.heads and stated.heads != config.heads:
        yield warning(
            "wrong-model",
            f"MODEL_PATH={path} has {config.heads} attention heads, and {stated.repo} has {stated.heads}: "
            "another model would be served under that name",
            f"Remove MODEL_PATH. To serve that folder, run `sparkserve run {path}`.",
        )


def _check_heads(argv: Sequence[str], heads: int | None, kv_heads: int | None) -> Iterator[Finding]:
    ranks = footprint.parallel_size(argv, _TENSOR)
    if heads is None or splits(heads, kv_heads, ranks):
        return
    which = f"{heads} attention heads" if heads % ranks else f"{kv_heads} key-value heads"
    working = [str(number) for number in range(1, max(ranks, 8) + 1) if splits(heads, kv_heads, number)]
    yield error(
        "heads-do-not-divide",
        f"the model's {which} cannot be shared among {ranks} ranks ({_TENSOR} {ranks})",
        f"Set TENSOR_PARALLEL_SIZE to one of {', '.join(working)}, and list that many nodes.",
    )


def _check_context(launch: Launch, limit: int | None, config: ModelConfig | None = None) -> Iterator[Finding]:
    node = launch.nodes[0]
    context = footprint.context_of(node.argv)
    allowed = is_on({**launch.host_env, **node.env}, "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    if allowed or context is None or limit is None or context <= limit:
        return
    # Earlier versions of vLLM multiply the limit by more kinds of RoPE scaling.
    unsure = launch.recipe.image and (config is None or "factor" in str(config.text))
    yield (warning if unsure else error)(
        "length-beyond-model",
        f"a context of {context:,} tokens is past the limit of {node.argv[2]}, which is {limit:,}",
        f"Write MAX_MODEL_LEN={limit} or less.",
    )


def _cache(argv: Sequence[str], model: Description, config: ModelConfig) -> Cache | None:
    """The cache of one rank, where its layout and its type are known."""
    width, storage = footprint.cache_width(argv, model), footprint.cache_storage(argv)
    if width is None and not storage.packed:
        return None
    try:
        return cache_of(
            config, ranks=footprint.parallel_size(argv, _TENSOR), width=width or 2, storage=storage
        )
    except UnknownLayout:
        return None  # `fit` says why; vLLM makes its own check during the boot


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _check_memory(
    launch: Launch, model: Description, config: ModelConfig, limit: int | None
) -> Iterator[Finding]:
    argv, on_cpu = launch.nodes[0].argv, launch.recipe.device == "cpu"
    weights, room = footprint.loaded_weights(launch, model), footprint.cache_budget(argv)
    if "--quantization" in argv and not config.quantization:
        weights = None  # vLLM may quantize them as it loads
    share = flag_value(argv, SHARE)
    budget = host_bytes() if on_cpu else round(float(share) * footprint.SPARK_BYTES) if share else None
    if room and not on_cpu:
        budget = round(HIGHEST_SAFE_SHARE * footprint.SPARK_BYTES)  # the share then limits nothing
    if weights is not None and budget is not None:
        if weights >= budget:
            whose = "this machine has" if on_cpu else "vLLM may use"
            yield error(
                "weights-do-not-fit",
                f"the weights need {format_size(weights)} on each node, and {whose} {format_size(budget)}",
                f"`sparkserve fit {model.name}` shows how many Sparks it takes. {_SKIP}",
            )
            return
        room = room or budget - weights
    context = footprint.context_of(argv) if "--max-model-len" in argv else limit
    if room and context and (cache := _cache(argv, model, config)):
        yield from _check_cache(argv, cache, context, room)


def _check_cache(argv: Sequence[str], cache: Cache, context: int, room: int) -> Iterator[Finding]:
    given = footprint.cache_budget(argv) is not None
    stages = footprint.parallel_size(argv, _PIPELINE)
    batched = footprint.batched_tokens(argv)
    needed = cache.bytes_for(context, batched) // stages
    likely = room if given else room - footprint.WORKING - cache.fixed_bytes // stages
    if needed <= likely:
        return
    longest = cache.longest(likely * stages, context, batched)
    more = "--kv-cache-memory-bytes" if given else "GPU_MEMORY_UTILIZATION"
    source = f"{more} gives it {format_size(room)}" if given else f"the weights leave {format_size(room)}"
    source += "" if given else f", of which vLLM's own work takes about {format_size(footprint.WORKING)}"
    shorter = f"Write MAX_MODEL_LEN={longest} or less, or raise" if longest else "Raise"
    # The working memory is an allowance, so it alone refuses nothing.
    yield (error if needed > room else warning)(
        "context-does-not-fit",
        f"a context of {context:,} tokens needs {format_size(needed)} of KV cache on each node, and {source}",
        f"{shorter} {more}. {_SKIP}",
    )
