"""Reads the headers of safetensors files, and no tensor data, with the standard library alone."""

import json
import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

INDEX_NAME = "model.safetensors.index.json"
MAX_JSON_BYTES = 100_000_000
"""The format's own limit for a header. Applied to indexes and configurations too."""

_BITS = {
    **dict.fromkeys(["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"], 8),
    **dict.fromkeys(["U16", "I16", "F16", "BF16"], 16),
    **dict.fromkeys(["U32", "I32", "F32"], 32),
    **dict.fromkeys(["U64", "I64", "F64", "C64"], 64),
    "F4": 4,
}


class HeaderError(ValueError):
    """A file is unreadable, truncated or malformed. The message starts with its name."""


@dataclass(frozen=True, slots=True)
class TensorHeader:
    dtype: str
    """The format's name for it, such as `BF16` or `F8_E4M3`."""
    shape: tuple[int, ...]
    file: Path
    start: int
    """Offset of the first byte from the start of the file."""
    end: int


def read_header(path: Path) -> dict[str, TensorHeader]:
    """The tensors of one file, which must be exactly as long as its header says."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise HeaderError(f"{path.name} is a Git LFS pointer, not the file itself")
            if length > MAX_JSON_BYTES:
                raise HeaderError(f"{path.name} is not a safetensors file: its header would exceed 100 MB")
            if size < 8 + length:
                raise HeaderError(f"{path.name} is truncated: it ends inside its header, at {size:,} bytes")
            entries = _parse_object(file.read(length), path)
    except OSError as problem:
        raise _unreadable(path, problem) from problem
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(name, entry, path, 8 + length) for name, entry in entries.items()}
    expected = max((tensor.end for tensor in tensors.values()), default=8 + length)
    if size != expected:
        state = "truncated" if size < expected else "too long"
        raise HeaderError(f"{path.name} is {state}: it has {size:,} bytes and its header says {expected:,}")
    return tensors


def read_checkpoint(folder: Path) -> tuple[dict[str, TensorHeader], list[str]]:
    """The tensors of every shard that can be read, and a message for each thing wrong with the files.

    Like vLLM, this reads the shards that the index names or, without an index, all of them.
    """
    try:
        shards = _shards(folder)
    except HeaderError as problem:
        return {}, [str(problem)]
    tensors: dict[str, TensorHeader] = {}
    problems = [] if shards else [f"{folder} has no .safetensors file"]
    for shard in shards:
        try:
            header = read_header(shard)
        except HeaderError as problem:
            problems.append(str(problem))
            continue
        if twice := sorted(header.keys() & tensors.keys()):
            more = f", and so are {len(twice) - 1:,} more" if len(twice) > 1 else ""
            problems.append(f"{twice[0]} is in both {tensors[twice[0]].file.name} and {shard.name}{more}")
        tensors |= header
    return tensors, problems


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object from a file such as `config.json`."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise HeaderError(f"{path.name} is over the limit of 100 MB")
        return _parse_object(path.read_bytes(), path)
    except OSError as problem:
        raise _unreadable(path, problem) from problem


def _shards(folder: Path) -> list[Path]:
    if not (folder / INDEX_NAME).exists():
        return sorted(folder.glob("*.safetensors"))
    files = read_json(folder / INDEX_NAME).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise HeaderError(f"{INDEX_NAME} has no weight_map from tensor names to file names")
    return [folder / name for name in sorted(set(files.values()))]


def _unreadable(path: Path, problem: OSError) -> HeaderError:
    if isinstance(problem, FileNotFoundError):
        return HeaderError(f"{path.name} is missing")
    return HeaderError(f"{path.name} cannot be read: {problem.strerror}")


def _parse_object(text: bytes, path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise HeaderError(f"{path.name} is damaged: its JSON does not parse ({problem})") from problem
    if not isinstance(parsed, dict):
        raise HeaderError(f"{path.name} is damaged: its JSON is not an object")
    return parsed


def _tensor(name: str, entry: Any, path: Path, data_start: int) -> TensorHeader:
    try:
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    except (KeyError, TypeError, ValueError) as problem:
        raise HeaderError(f"{path.name} is damaged: the entry of {name} is incomplete") from problem
    if not isinstance(dtype, str) or not all(type(n) is int and n >= 0 for n in (*shape, start, end)):
        raise HeaderError(f"{path.name} is damaged: the entry of {name} is malformed")
    if end < start or (dtype in _BITS and prod(shape) * _BITS[dtype] != 8 * (end - start)):
        raise HeaderError(f"{path.name} is damaged: {name}, {dtype} {list(shape)}, has {end - start:,} bytes")
    return TensorHeader(dtype, shape, path, data_start + start, data_start + end)
