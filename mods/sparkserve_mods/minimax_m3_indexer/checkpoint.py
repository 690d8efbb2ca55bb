"""Checks the indexer's tensors from a checkpoint's headers, before anything is loaded."""

import re
from collections import defaultdict
from pathlib import Path

from sparkserve.weights.headers import read_tensors

_INDEXER_TENSOR = re.compile(r"(?P<layer>.*\.self_attn)\.(?P<leaf>index_[qk]_(?:proj|norm)\..+)")
_PROJECTIONS = ("index_q_proj.weight", "index_k_proj.weight")
_UNQUANTIZED = ("BF16", "F16", "F32")


def problems(folder: Path) -> list[str]:
    """List what would keep the mod from serving this checkpoint.

    Every layer with an indexer must have both of its projections, unquantized.
    """
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, tensor in read_tensors(folder).items():
        if (match := _INDEXER_TENSOR.fullmatch(name)) and "mtp." not in name:
            layers[match["layer"]][match["leaf"]] = tensor.dtype
    if not layers:
        return ["the checkpoint has no self_attn.index_q_proj: minimax-m3-indexer is for MiniMax-M3"]
    wrong = [
        f"{layer}.{leaf} is {dtypes.get(leaf, 'missing')}"
        for layer, dtypes in layers.items()
        for leaf in _PROJECTIONS
        if dtypes.get(leaf) not in _UNQUANTIZED
    ]
    if not wrong:
        return []
    others = f" (and {len(wrong) - 1} more like it)" if len(wrong) > 1 else ""
    return [f"{wrong[0]}{others}: minimax-m3-indexer needs unquantized indexer projections"]
