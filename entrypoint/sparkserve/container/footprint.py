"""Works out what a node's engine will hold in memory, from its files or else from the recipe's sizes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from sparkserve.plan.launch import flag_value
from sparkserve.protocol.spec import NodeSpec
from sparkserve.recipes.schema import Weights
from sparkserve.weights.ensure import cached_snapshot
from sparkserve.weights.files import is_weight
from sparkserve.weights.headers import CheckpointError, read_tensors
from sparkserve.weights.needs import weights_of

_SPLITS_WEIGHTS = ("--tensor-parallel-size", "--pipeline-parallel-size")
_DRAFTER_TENSORS = "mtp."
"""Of a drafter inside the model's checkpoint. vLLM skips them unless it drafts with them."""


def _stored_bytes(path: Path, *, with_drafter: bool) -> int | None:
    """Return the size of the weights on disk.

    It is None for what is absent or damaged, which the checkpoint's own check explains.
    """
    if not path.is_dir():
        return path.stat().st_size if path.is_file() else None
    try:
        tensors = read_tensors(path)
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


def _bytes_of(order: NodeSpec, env: Mapping[str, str], name: str, *, with_drafter: bool) -> int | None:
    """Return the size of the weights of `name`, a path or a repository."""
    if name.startswith("/"):
        return _stored_bytes(Path(name), with_drafter=with_drafter)
    for weights in weights_of(order.recipe, order.argv):
        if weights.repo == name and (snapshot := cached_snapshot(weights, env)):
            return _stored_bytes(snapshot.folder, with_drafter=with_drafter)
    declared: list[Weights] = [each for each in (order.recipe.model, order.recipe.drafter) if each]
    return next((round(each.size_gb * 1e9) for each in declared if each.repo == name and each.size_gb), None)


def node_weights(order: NodeSpec, env: Mapping[str, str]) -> int | None:
    """The bytes of weights that this node keeps in memory, or None where nothing tells yet."""
    recipe, argv = order.recipe, order.argv
    if recipe.needs_container and (len(order.nodes) > 1 or "--engram-config" in argv):
        return None  # a patched vLLM may keep Engram tables on disk in its own way
    text = flag_value(argv, "--speculative-config") or ""
    speculation = json.loads(text) if text.lstrip().startswith("{") else {}
    drafter = str(speculation.get("model") or flag_value(argv, "--spec-model") or "")
    separate = "/" in drafter and drafter != argv[2]  # `ngram` and `mtp` are methods
    method = str(speculation.get("method") or drafter or flag_value(argv, "--spec-method") or "")
    inside = bool(method) and not separate and not method.startswith(("ngram", "suffix"))
    if (total := _bytes_of(order, env, argv[2], with_drafter=inside)) is None:
        return None
    on_disk = round(sum(gb for mod, gb in recipe.model.on_disk_gb.items() if mod in recipe.mods) * 1e9)
    if on_disk < total:  # otherwise MODEL_PATH holds another model than the one that the figure is of
        total -= on_disk
    if separate and (extra := _bytes_of(order, env, drafter, with_drafter=True)):
        total += extra
    if "--enable-expert-parallel" in argv:
        return total // len(order.nodes)
    return total // math.prod(max(int(flag_value(argv, flag) or 1), 1) for flag in _SPLITS_WEIGHTS)
