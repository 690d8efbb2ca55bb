"""Writes a safetensors file one tensor at a time. The library would first make two copies of the whole."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch

from sparkserve_mods.moe.tensors import DTYPE_NAMES

_ALIGNMENT = 8


def blank(like: torch.Tensor) -> torch.Tensor:
    """Zeros that take no memory, and no room in a file."""
    return (
        torch.zeros(like.element_size(), dtype=torch.uint8, device="cpu").view(like.dtype).expand(like.shape)
    )


def write_shard(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    # The widest types come first, so that every tensor is aligned.
    ordered = dict(sorted(tensors.items(), key=lambda entry: -entry[1].element_size()))
    entries, end = {}, 0
    for name, tensor in ordered.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (start, end),
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in ordered.values():
            if tensor.dim() > 1 and not any(tensor.stride()):
                file.seek(tensor.nbytes, os.SEEK_CUR)
            else:
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.truncate()
