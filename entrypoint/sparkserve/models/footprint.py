"""Works out what a node's engine will hold in memory, from its files or else from the recipe's sizes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparkserve.flags.values import size
from sparkserve.models.config import ModelConfig
from sparkserve.models.description import Description, describe, of_folder
from sparkserve.models.kv_cache import Storage
from sparkserve.plan.launch import Launch, flag_value, json_flag
from sparkserve.plan.sizes import ENGRAM, GIB, PACKED_CACHES, SHARE, SPARK_MEMORY_GIB, on_disk_bytes
from sparkserve.recipes.schema import Recipe, Weights
from sparkserve.weights.ensure import cached_snapshot
from sparkserve.weights.files import is_weight
from sparkserve.weights.headers import CheckpointError, read_tensors
from sparkserve.weights.needs import weights_of

SPARK_BYTES = round(SPARK_MEMORY_GIB * GIB)
WORKING = 2 * GIB
"""Activations and CUDA graphs. DeepSeek-V4-Flash took 1.9 GiB for them on an H200."""
CPU_PROCESSES = 2 * GIB
"""An allowance for the supervisor, vLLM's two processes and their activations on a CPU."""

_VLLMS_BATCHED_TOKENS = 2048
"""Its default for a server on a GB10, and on a CPU."""
_VLLMS_REQUESTS = 256
"""Its default for --max-num-seqs on a GB10."""
_CACHE_WIDTHS = {"bfloat16": 2, "float16": 2, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "fp8_ds_mla": 1}
_SPLITS_WEIGHTS = ("--tensor-parallel-size", "--pipeline-parallel-size")
_DRAFTER_TENSORS = "mtp."
"""Of a drafter inside the model's checkpoint. vLLM skips them unless it drafts with them."""


def process_bytes(nodes: int) -> int:
    """What vLLM takes on a Spark before its share begins to count.

    Owners report 2.7 GiB, and up to 9 with NCCL.
    """
    return (9 if nodes > 1 else 3) * GIB


def node_bytes(launch: Launch, total: int = SPARK_BYTES) -> int | None:
    """The bytes that a launch takes on each of its nodes, whose memory is `total`. Opens no connection.

    vLLM fills its whole share, unless the KV cache's size is given. The host's own reserve is not counted.
    It is None where the figure depends on weights of unknown size.
    """
    argv, nodes = launch.nodes[0].argv, len(launch.nodes)
    share, cache = flag_value(argv, SHARE), cache_budget(argv)
    beside = CPU_PROCESSES if launch.recipe.device == "cpu" else process_bytes(nodes)
    if cache:
        weights = loaded_weights(launch, served_model(launch, online=False))
        working = 0 if launch.recipe.device == "cpu" else WORKING
        return None if weights is None else beside + working + weights + cache
    return None if share in (None, "None") else beside + round(float(str(share)) * total)


def served_model(launch: Launch, *, online: bool) -> Description | None:
    """Describe the model that a launch serves, if its configuration is at hand."""
    argv = launch.nodes[0].argv
    folder = Path(argv[2])
    if folder.is_absolute():
        return of_folder(folder) if (folder / "config.json").is_file() else None
    wanted = (weights for weights in weights_of(launch.recipe, argv) if weights.repo == argv[2])
    weights = next(wanted, None)
    return describe(weights, launch.host_env, online=online) if weights else None


def loaded_weights(launch: Launch, model: Description | None) -> int | None:
    """A node's weights in the type that vLLM loads them in. The file list stands in for an unstated size."""
    recipe, argv = launch.recipe, launch.nodes[0].argv
    if model and model.weights_bytes and recipe.model.size_gb is None:
        sized = recipe.model.model_copy(update={"size_gb": model.weights_bytes / 1e9})
        recipe = recipe.model_copy(update={"model": sized})
    stored = node_weights(recipe, argv, len(launch.nodes), launch.host_env)
    if stored and model is None and recipe.device == "cpu":
        return stored * value_width(argv) // 2  # the most that it can be: the CPU engine has no quantization
    return in_memory(stored, model.config, value_width(argv)) if model and stored else stored


def in_memory(stored: int, config: ModelConfig, width: int) -> int:
    """The size of `stored` bytes of weights once the unquantized ones have `width` bytes each."""
    if config.quantization or config.stored_width is None:
        return stored
    return stored * width // config.stored_width


def value_width(argv: Sequence[str]) -> int:
    """The bytes of one activation or unquantized weight."""
    return 4 if flag_value(argv, "--dtype") in ("float32", "float") else 2


def cache_budget(argv: Sequence[str]) -> int | None:
    text = flag_value(argv, "--kv-cache-memory-bytes")
    return None if text in (None, "", "None") else size(str(text))


def cache_width(argv: Sequence[str], model: Description) -> int | None:
    """The bytes of one value in the KV cache. None for a packed type, whose size is not known."""
    kind = flag_value(argv, "--kv-cache-dtype") or "auto"
    return (1 if model.brings_fp8_cache else value_width(argv)) if kind == "auto" else _CACHE_WIDTHS.get(kind)


def cache_storage(argv: Sequence[str]) -> Storage:
    kind, attention = flag_value(argv, "--kv-cache-dtype"), json_flag(argv, "--attention-config")
    backend = str(flag_value(argv, "--attention-backend") or attention.get("backend"))
    requests = flag_value(argv, "--max-num-seqs")
    return Storage(
        packed=kind if kind in PACKED_CACHES and backend.upper() == "PACKED_KV" else None,
        index=str(attention.get("indexer_kv_dtype", "auto")),
        requests=int(requests) if requests and requests.isdecimal() else _VLLMS_REQUESTS,
    )


def context_of(argv: Sequence[str]) -> int | None:
    """The context that was asked for. It is None where vLLM is to choose one."""
    text = flag_value(argv, "--max-model-len")
    return None if text is None or text.strip().lower() in ("", "none", "auto", "-1") else size(text)


def batched_tokens(argv: Sequence[str]) -> int:
    text = flag_value(argv, "--max-num-batched-tokens")
    return _VLLMS_BATCHED_TOKENS if text in (None, "", "None") else size(str(text))


def parallel_size(argv: Sequence[str], flag: str) -> int:
    return max(int(flag_value(argv, flag) or 1), 1)


def _stored_bytes(path: Path, *, with_drafter: bool, part: str = "") -> int | None:
    """Return the size of the weights on disk.

    It is None for what is absent or damaged, which the checkpoint's own check explains.
    """
    if not path.is_dir():
        return path.stat().st_size if path.is_file() else None
    try:
        tensors = read_tensors(path, part)
    except CheckpointError:
        return None
    if not tensors:
        return sum(file.stat().st_size for file in path.iterdir() if is_weight(file.name) and file.is_file())
    # A Mistral checkpoint may hold its weights twice; vLLM then loads only the consolidated files.
    consolidated = {name: info for name, info in tensors.items() if info.path.name.startswith("consolidated")}
    return sum(
        info.size
        for name, info in (consolidated or tensors).items()
        if with_drafter or not name.startswith(_DRAFTER_TENSORS)
    )


def _bytes_of(
    recipe: Recipe, argv: Sequence[str], env: Mapping[str, str], name: str, *, with_drafter: bool
) -> int | None:
    """Return the size of the weights of `name`, a path or a repository."""
    if name.startswith("/"):
        return _stored_bytes(Path(name), with_drafter=with_drafter)
    for weights in weights_of(recipe, argv):
        if weights.repo == name and (snapshot := cached_snapshot(weights, env)):
            return _stored_bytes(snapshot.folder, with_drafter=with_drafter, part=weights.tensors)
    declared: list[Weights] = [each for each in (recipe.model, recipe.drafter) if each]
    return next((round(each.size_gb * 1e9) for each in declared if each.repo == name and each.size_gb), None)


def node_weights(recipe: Recipe, argv: Sequence[str], nodes: int, env: Mapping[str, str]) -> int | None:
    """The bytes of weights that a node keeps in memory, or None where nothing tells yet."""
    if recipe.needs_container and (nodes > 1 or ENGRAM in argv):
        return None  # a patched vLLM may keep Engram tables on disk in its own way
    speculation = json_flag(argv, "--speculative-config")
    drafter = str(speculation.get("model") or flag_value(argv, "--spec-model") or "")
    separate = "/" in drafter and drafter != argv[2]  # `ngram` and `mtp` are methods
    method = str(speculation.get("method") or drafter or flag_value(argv, "--spec-method") or "")
    inside = bool(method) and not separate and not method.startswith(("ngram", "suffix"))
    if (total := _bytes_of(recipe, argv, env, argv[2], with_drafter=inside)) is None:
        return None
    on_disk = on_disk_bytes(recipe, json_flag(argv, ENGRAM))
    if on_disk < total:  # otherwise MODEL_PATH holds another model than the one that the figure is of
        total -= on_disk
    if separate and (extra := _bytes_of(recipe, argv, env, drafter, with_drafter=True)):
        total += extra
    if "--enable-expert-parallel" in argv:
        return total // nodes
    return total // math.prod(parallel_size(argv, flag) for flag in _SPLITS_WEIGHTS)
