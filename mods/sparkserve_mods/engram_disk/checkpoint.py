"""Finds the Engram tables in a checkpoint, from its configuration and headers alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sparkserve.weights.headers import (
    CheckpointError,
    TensorInfo,
    read_header,
    read_index,
    read_json,
    read_tensors,
)
from sparkserve_mods.engram_disk.errors import EngramDiskError

_COLUMNS_PER_SCALE = 32


@dataclass(frozen=True)
class Table:
    """One layer's table: a matrix of quantized values and a matrix of their scales, row for row."""

    values: TensorInfo
    scales: TensorInfo


def find_table(folder: Path, layer: int, *, rows: int, dim: int, packed_fp4: bool) -> Table:
    """The table of one layer, which must be stored as the model's configuration describes it."""
    name = f"layers.{layer}.engram.embed"
    dtypes, width = (("U8", "I8"), dim // 2) if packed_fp4 else (("F8_E4M3",), dim)
    return Table(
        _find(folder, f"{name}.weight", dtypes, (rows, width)),
        _find(folder, f"{name}.scale", ("F8_E8M0", "U8"), (rows, dim // _COLUMNS_PER_SCALE)),
    )


def problems(folder: Path) -> list[str]:
    """What would keep the mod from serving this checkpoint."""
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    fields = {**text, **config} if isinstance(text, dict) else config
    layers, sizes, dim = (fields.get(f"engram_{key}") for key in ("layer_ids", "num_embeddings", "head_dim"))
    if not (isinstance(layers, list) and isinstance(sizes, list) and isinstance(dim, int)):
        return ["config.json describes no Engram tables: engram-disk is for DeepSeek-V4.1"]
    if not layers or len(layers) != len(sizes):
        return [f"config.json lists {len(layers)} Engram layers and {len(sizes)} table sizes"]
    quantization = fields.get("quantization_config")
    packed_fp4 = isinstance(quantization, Mapping) and quantization.get("engram_embed_quant") == "mxfp4"
    found = []
    for layer, rows in zip(layers, sizes, strict=True):
        try:
            find_table(folder, layer, rows=rows, dim=dim, packed_fp4=packed_fp4)
        except EngramDiskError as problem:
            found.append(problem.args[0])
    return found


def _find(folder: Path, name: str, dtypes: tuple[str, ...], shape: tuple[int, int]) -> TensorInfo:
    try:
        index = read_index(folder)
        if index is None:
            tensor = read_tensors(folder).get(name)
        else:
            tensor = read_header(folder / index[name]).get(name) if name in index else None
    except CheckpointError as problem:
        raise EngramDiskError(str(problem)) from problem
    if tensor is None:
        raise EngramDiskError(f"the checkpoint in {folder} has no tensor {name}")
    if tensor.dtype not in dtypes or tensor.shape != shape or tensor.size != shape[0] * shape[1]:
        raise EngramDiskError(
            f"{name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)} in {tensor.size:,} bytes, "
            f"but config.json calls for {' or '.join(dtypes)} {list(shape)}"
        )
    return tensor
