"""What the formats' containers share: the table of expected tensors and its check."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from sparkserve_mods.moe.supported import size_problems

WIDTH_MULTIPLE = 256
"""The block of ggml's formats."""
DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
}
"""As safetensors spells them."""


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def check_widths(hidden: int, width: int, multiple: int = WIDTH_MULTIPLE) -> None:
    """Raise ValueError unless both sizes are whole numbers of blocks."""
    if problems := size_problems(hidden, width, multiple):
        raise ValueError("; ".join(problems))


def tensors_of(container: object) -> dict[str, torch.Tensor]:
    return {name: value for name, value in vars(container).items() if isinstance(value, torch.Tensor)}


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
