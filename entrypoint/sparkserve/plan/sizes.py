"""Do the memory share, the parallel sizes and the weights fit the machines?"""

import math
import re
from collections.abc import Iterator, Mapping

from sparkserve.base.findings import Finding, error, warning
from sparkserve.plan.arguments import Arguments
from sparkserve.recipes.catalogue import LoadedRecipe
from sparkserve.recipes.schema import Recipe

GIB = 2**30
SPARK_MEMORY_GIB = 121.69  # MemTotal of a DGX Spark
HIGHEST_SAFE_SHARE = 0.92
DEFAULT_SHARE = 0.7  # for a recipe that names none; vLLM's own default is all of the memory

SHARE = "--gpu-memory-utilization"
SHARE_IN_GB = "--gpu-memory-utilization-gb"  # added by one of eugr's mods, in place of the share
ENGRAM = "--engram-config"
SPECULATION = "--speculative-config"
NVFP4, KVARN = "nvfp4", "kvarn_k4v2_g128"
PACKED_CACHES = (NVFP4, KVARN)  # the cache types of the mod packed-kv
_DISK_OFFLOAD = "disk_offload"
_SPLITS_WEIGHTS = ("--tensor-parallel-size", "--pipeline-parallel-size")
_PARALLEL = (*_SPLITS_WEIGHTS, "--data-parallel-size", "--prefill-context-parallel-size")
_POSITIVE = (*_PARALLEL, "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens", "--block-size")


def ranks(arguments: Arguments, flags: tuple[str, ...] = _PARALLEL) -> int:
    """How many ranks the parallel sizes make. A Spark has one GPU, so each rank needs a node."""
    return math.prod(max(arguments.value(name) or 1, 1) for name in flags)


def _savers(recipe: Recipe, engram_config: object) -> list[str]:
    """The keys of `on_disk_gb` that are in force: the recipe's mods and image, and vLLM's disk reader."""
    offloads = isinstance(engram_config, Mapping) and engram_config.get(_DISK_OFFLOAD)
    return [*recipe.mods, *([_DISK_OFFLOAD] if offloads else []), *(["image"] if recipe.image else [])]


def on_disk_bytes(recipe: Recipe, engram_config: object) -> int:
    """The weights that are never loaded. `engram_config` is the value of --engram-config."""
    return round(
        sum(recipe.model.on_disk_gb.get(key, 0) for key in set(_savers(recipe, engram_config))) * 1e9
    )


def resident_gib(recipe: Recipe, engram_config: object = None) -> float | None:
    """The weights that stay in memory, over all nodes."""
    if recipe.model.size_gb is None:
        return None
    drafter = recipe.drafter.size_gb or 0 if recipe.drafter else 0
    return ((recipe.model.size_gb + drafter) * 1e9 - on_disk_bytes(recipe, engram_config)) / GIB


def written_share(loaded: LoadedRecipe) -> float | None:
    """The memory share of a foreign recipe, whose flags are plain text."""
    text = str(loaded.recipe.args.get(SHARE[2:]))
    return float(text) if re.fullmatch(r"\d*\.?\d+", text) else None


def check_counts(arguments: Arguments) -> Iterator[Finding]:
    for name in _POSITIVE:
        value = arguments.value(name)
        if value is not None and value < 1 and (name, value) != (arguments.table.engine.unlimited, -1):
            argument = arguments.flags[name]
            yield error("bad-value", f"{argument} is below 1 ({argument.origin})", "Give a positive number.")


def check_share(arguments: Arguments, recipes_own: float | None, allow_high: bool) -> Iterator[Finding]:
    argument, share = arguments.flags.get(SHARE), arguments.value(SHARE)
    if argument is None:
        yield from _check_gigabytes(arguments)
        return
    found = f"{argument} ({argument.origin})"
    if share is None:
        if argument.values == ("None",):
            yield error("bad-memory-share", f"{found} means all of the memory", "Give a share such as 0.8.")
    elif not 0 < share <= 1:
        meant = share / 100 if 1 < share <= 100 else 0.8
        message = f"{found} is not a share between 0 and 1"
        yield error("bad-memory-share", message, f"Write GPU_MEMORY_UTILIZATION={meant:g}")
    elif share > HIGHEST_SAFE_SHARE:
        left = (1 - share) * SPARK_MEMORY_GIB
        message = f"{found} leaves {left:.1f} GiB for everything else, and a Spark that runs out freezes"
        limit = max(HIGHEST_SAFE_SHARE, recipes_own or 0)
        if share > limit and not allow_high:
            fix = (
                f"Write GPU_MEMORY_UTILIZATION={limit:g} or less, or take the risk with ALLOW_HIGH_MEMORY=1."
            )
            yield error("high-memory", message, fix)
        else:
            yield warning("high-memory", message, "Run the host headless, with no other work on it.")


def _check_gigabytes(arguments: Arguments) -> Iterator[Finding]:
    argument, limit = arguments.flags.get(SHARE_IN_GB), HIGHEST_SAFE_SHARE * SPARK_MEMORY_GIB
    amount = "".join(argument.values) if argument else ""
    if argument and re.fullmatch(r"\d+(\.\d*)?", amount) and float(amount) > limit:
        message = f"{argument} ({argument.origin}) is over {limit:.2f} GiB, and a Spark that runs out freezes"
        report = error if float(amount) > SPARK_MEMORY_GIB else warning
        yield report("high-memory", message, f"Pass --gpu-mem {math.floor(limit)} or less.")


def check_nodes(arguments: Arguments, available: int, *, named_now: bool) -> Iterator[Finding]:
    """Compare the nodes needed with those listed. `named_now` means by -n, and not by a standing list."""
    needed, loaded, recipe = ranks(arguments), arguments.loaded, arguments.loaded.recipe
    have = f"{available} is given" if available == 1 else f"{available} are given"
    add = "List them with -n HEAD,WORKER or CLUSTER_NODES"
    most = 1 if recipe.own_command else recipe.max_nodes
    used = max(needed, available) if named_now else needed
    if most and used > most:
        rule = "is solo_only" if most == 1 else f"takes at most {most} nodes"
        where = loaded.document.where("max_nodes" if recipe.max_nodes else "image")
        message = f"{loaded.name} {rule} ({where}), and {used} are asked for"
        yield error(
            "too-many-nodes", message, "Pass --solo, or list fewer nodes and lower the parallel sizes."
        )
        return
    lowered = not recipe.cluster_only and arguments.from_user & set(_PARALLEL)
    short = recipe.nodes > available and not lowered
    if short and (recipe.cluster_only or needed <= available):
        rule = "is cluster_only: it needs at least" if recipe.cluster_only else "needs"
        message = f"{loaded.name} {rule} {recipe.nodes} nodes ({loaded.document.where('nodes')}), and {have}"
        yield error("too-few-nodes", message, f"{add}.")
    if needed > available:
        given = [arguments.flags[name] for name in _PARALLEL if (arguments.value(name) or 1) > 1]
        sizes = " x ".join(f"{argument} ({argument.origin})" for argument in given)
        message = f"{sizes} needs {needed} nodes with one GPU each, and {have}"
        yield error("too-few-nodes", message, f"{add}, or lower the size.")
    elif needed < available and not short:
        message = f"{available} nodes are given, and the parallel sizes use only the first {needed}"
        yield warning("spare-nodes", message, "Set TENSOR_PARALLEL_SIZE to use them, or list fewer.")


def check_fit(arguments: Arguments) -> Iterator[Finding]:
    recipe, engram_config = arguments.loaded.recipe, arguments.value(ENGRAM)
    if recipe.drafter and recipe.drafter.optional and SPECULATION not in arguments.flags:
        recipe = recipe.model_copy(update={"drafter": None})
    total, share = resident_gib(recipe, engram_config), arguments.value(SHARE)
    if total is None or share is None or not 0 < share <= 1:
        return
    split = ranks(arguments, _SPLITS_WEIGHTS)
    each, budget = total / split, share * SPARK_MEMORY_GIB
    if each < budget:
        return
    enough = math.ceil((each + 4) / SPARK_MEMORY_GIB * 100) / 100
    if helpful := [key for key in recipe.model.on_disk_gb if key not in _savers(recipe, engram_config)]:
        saved = recipe.model.on_disk_gb[helpful[0]] * 1e9 / GIB
        where = f"{ENGRAM}, as true" if helpful[0] == _DISK_OFFLOAD else "the recipe's `mods`"
        fix = f"Add {helpful[0]} to {where}: it keeps {saved:.1f} GiB on disk."
    elif enough <= HIGHEST_SAFE_SHARE:
        fix = f"Write GPU_MEMORY_UTILIZATION={enough:g} or more, which leaves 4 GiB for the KV cache."
    else:
        fix = "Use more nodes (-n HEAD,WORKER), or a smaller quantization of the model."
    nodes = "1 node" if split == 1 else f"{split} nodes"
    yield error(
        "weights-do-not-fit",
        f"the weights need {total:.1f} GiB / {nodes} = {each:.1f} GiB on each, "
        f"and {arguments.table.engine.title} may use {share:g} x {SPARK_MEMORY_GIB} GiB = {budget:.1f} GiB",
        fix,
    )
