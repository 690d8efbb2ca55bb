"""What the formats' containers share: the table of expected tensors and its check."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

WIDTH_MULTIPLE = 256


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def check_widths(hidden: int, width: int) -> None:
    """Raise ValueError unless both sizes are whole numbers of blocks."""
    for name, size in (("hidden size", hidden), ("expert width", width)):
        if size <= 0 or size % WIDTH_MULTIPLE:
            raise ValueError(f"the {name} is {size}; it must be a positive multiple of {WIDTH_MULTIPLE}")


def check_tensors(container: object, specs: Mapping[str, TensorSpec]) -> None:
    """Raise ValueError naming every field of `container` that differs from its spec."""
    tensors = {name: getattr(container, name) for name in specs}
    problems = [
        f"{name} is {tensor.dtype} {list(tensor.shape)}, "
        f"expected {specs[name].dtype} {list(specs[name].shape)}"
        for name, tensor in tensors.items()
        if (tuple(tensor.shape), tensor.dtype) != specs[name]
    ]
    problems += [
        f"{name} is not contiguous" for name, tensor in tensors.items() if not tensor.is_contiguous()
    ]
    if len({tensor.device for tensor in tensors.values()}) > 1:
        problems.append("the tensors are on different devices")
    if problems:
        raise ValueError(f"{type(container).__name__}: {'; '.join(problems)}")
