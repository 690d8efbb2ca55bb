"""Reads the headers of safetensors files. Uses the standard library only and never reads tensor data."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

INDEX_NAME = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000
"""The limit that the safetensors library itself applies."""
MAX_JSON_BYTES = 200_000_000

_LENGTH_BYTES = 8
_LFS_POINTER = b"version "


class CheckpointError(ValueError):
    """A checkpoint's file is unreadable, cut short or malformed."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.path} {self.problem}"

    @classmethod
    def unreadable(cls, path: Path, cause: OSError) -> "CheckpointError":
        if not isinstance(cause, FileNotFoundError):
            return cls(path, f"cannot be read: {cause.strerror}")
        if path.is_symlink():
            return cls(path, f"is a link to {os.readlink(path)}, which does not exist")
        return cls(path, "is missing")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    path: Path
    dtype: str
    """As safetensors spells it: `BF16`, `F8_E4M3`, `U8`, `I32`, ..."""
    shape: tuple[int, ...]
    offset: int
    """Of the tensor's first byte, from the start of the file."""
    size: int
    """In bytes."""


def read_header(path: Path) -> dict[str, TensorInfo]:
    """The tensors of one file, which must be exactly as long as its header says."""
    raw, file_size = _raw_header(path)
    start = _LENGTH_BYTES + len(raw)
    entries = _parse_object(path, raw)
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(path, name, entry, start) for name, entry in entries.items()}
    expected = max((tensor.offset + tensor.size for tensor in tensors.values()), default=start)
    if file_size != expected:
        state = "truncated" if file_size < expected else "too long"
        raise CheckpointError(path, f"is {state}: it has {file_size:,} bytes, its header says {expected:,}")
    return tensors


def read_json(path: Path) -> dict[str, object]:
    """A JSON object, such as `config.json` or the index."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(path, f"is larger than the limit of {MAX_JSON_BYTES:,} bytes")
        return _parse_object(path, path.read_bytes())
    except OSError as problem:
        raise CheckpointError.unreadable(path, problem) from problem


def read_index(folder: Path) -> dict[str, str] | None:
    """Each tensor's file name, or None for a checkpoint without an index."""
    path = folder / INDEX_NAME
    if not os.path.lexists(path):
        return None
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(path, "has no `weight_map` from tensor names to file names")
    return weight_map


def shards_of(index: dict[str, str], prefix: str = "") -> list[str]:
    """The files that hold the tensors whose names begin with `prefix`."""
    return sorted({shard for name, shard in index.items() if name.startswith(prefix)})


def shard_paths(folder: Path, prefix: str = "") -> list[Path]:
    """The files that vLLM would load: the index's, or else every safetensors file in the folder."""
    index = read_index(folder)
    if index is None:
        return sorted(folder.glob("*.safetensors"))
    return [folder / name for name in shards_of(index, prefix)]


def read_tensors(folder: Path, prefix: str = "") -> dict[str, TensorInfo]:
    """The tensors of a checkpoint whose names begin with `prefix`, by name."""
    headers = map(read_header, shard_paths(folder, prefix))
    return {name: tensor for header in headers for name, tensor in header.items() if name.startswith(prefix)}


def _raw_header(path: Path) -> tuple[bytes, int]:
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            prefix = file.read(_LENGTH_BYTES)
            length = int.from_bytes(prefix, "little")
            if prefix == _LFS_POINTER:
                raise CheckpointError(path, "is a Git LFS pointer, not the weights that it points to")
            if length > MAX_HEADER_BYTES:
                raise CheckpointError(path, f"is not a safetensors file: it claims a {length:,}-byte header")
            if file_size < _LENGTH_BYTES + length:
                raise CheckpointError(path, f"is truncated: its {file_size:,} bytes end inside the header")
            return file.read(length), file_size
    except OSError as problem:
        raise CheckpointError.unreadable(path, problem) from problem


def _parse_object(path: Path, raw: bytes) -> dict[str, object]:
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as problem:
        raise CheckpointError(path, f"holds invalid JSON: {problem}") from problem
    if not isinstance(value, dict):
        raise CheckpointError(path, "holds JSON that is not an object")
    return value


def _tensor(path: Path, name: str, entry: object, start: int) -> TensorInfo:
    if isinstance(entry, dict):
        dtype, shape, span = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
        if isinstance(dtype, str) and isinstance(shape, list) and isinstance(span, list) and len(span) == 2:
            begin, end = span
            if all(type(number) is int and number >= 0 for number in (*shape, begin, end)) and begin <= end:
                return TensorInfo(path, dtype, tuple(shape), start + begin, end - begin)
    raise CheckpointError(path, f"has a malformed header entry for {name[:200]!r}")
