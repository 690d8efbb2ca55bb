"""What the loaders and header checks share about a checkpoint's shards. Needs neither torch nor vLLM."""

from pathlib import Path
from typing import NamedTuple

from sparkserve.weights.headers import CheckpointError, TensorInfo, read_header, shard_paths

_MAX_LISTED = 8


class Slot(NamedTuple):
    """Where in the model an expert tensor goes."""

    layer: int
    field: str
    """The parameter of the layer's routed experts."""
    within: tuple[int, ...] = ()
    """An index into that parameter."""
    split_axis: int | None = None
    """The tensor's axis that tensor parallelism divides."""


def abridge(lines: list[str]) -> list[str]:
    """The first few lines, since one cause can affect a hundred thousand tensors."""
    if len(lines) <= _MAX_LISTED:
        return lines
    return [*lines[: _MAX_LISTED - 1], f"{lines[_MAX_LISTED - 1]} (and {len(lines) - _MAX_LISTED:,} more)"]


def read_shards(folder: Path) -> tuple[list[dict[str, TensorInfo]], list[str]]:
    """The header of each sound shard, and what is wrong with each of the others."""
    try:
        shards = shard_paths(folder)
    except CheckpointError as problem:
        return [], [str(problem)]
    headers, damaged = [], []
    for shard in shards:
        try:
            headers.append(read_header(shard))
        except CheckpointError as problem:
            damaged.append(str(problem))
    return headers, damaged
