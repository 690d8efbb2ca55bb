"""One attention layer's use of its cache in a step: write, choose blocks, attend."""

from dataclasses import dataclass

import torch

from sparkserve_mods.packed_kv.formats import KVARN, PAGE, TAIL, nvfp4_bytes, token_bytes
from sparkserve_mods.packed_kv.kernels import attention, indexer, kvarn, nvfp4
from sparkserve_mods.packed_kv.kernels.step import Step


@dataclass(frozen=True)
class Shape:
    """What decides which kernels a layer needs."""

    cache_type: str
    dtype: torch.dtype
    query_heads: int
    heads: int
    """Of keys and values. A sparse layer has as many heads of index queries, and one of index keys."""
    head_size: int
    chosen_blocks: int = 0
    """How many blocks a token reads. A dense layer, which reads all, has 0."""
    local_blocks: int = 0

    def pages(self, count: int, device: torch.device) -> torch.Tensor:
        """Empty pages, in the shape that vLLM allocates."""
        size = token_bytes(self.cache_type, self.head_size)
        return torch.zeros(count, self.heads, PAGE, size, dtype=torch.uint8, device=device)

    def index_pages(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(count, 1, PAGE, nvfp4_bytes(self.head_size), dtype=torch.uint8, device=device)


class Layer:
    """Tensors are [tokens, heads, head size]. Only the stride between tokens may have gaps."""

    def __init__(self, shape: Shape, scale: float, seats: int, device: torch.device) -> None:
        self.shape, self.scale = shape, scale
        self.tails = None
        if shape.cache_type == KVARN:
            size = (seats, shape.heads, 2, TAIL, shape.head_size)
            self.tails = torch.zeros(size, dtype=shape.dtype, device=device)

    def choose(
        self, step: Step, cache: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor
    ) -> torch.Tensor:
        """Store the step's index keys, and return each token's blocks."""
        chosen = queries.new_empty(
            (step.tokens, self.shape.heads, self.shape.chosen_blocks), dtype=torch.int32
        )
        nvfp4.write(step, cache, keys)
        indexer.choose(step, cache, queries, chosen, self.shape.local_blocks)
        return chosen

    def attend(
        self,
        step: Step,
        cache: torch.Tensor,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        outputs: torch.Tensor,
        chosen: torch.Tensor | None = None,
    ) -> None:
        """Store the step's keys and values, and fill `outputs`. `chosen` must come straight from `choose`."""
        # A longer step's last tokens could overwrite the part of the tail that its first ones still read.
        short = step.max_new_tokens <= TAIL - PAGE
        if self.tails is None:
            nvfp4.write(step, cache, keys, values, beside=chosen is not None)
        else:
            kvarn.write(
                step, cache, self.tails, keys, values, seal=True, keep=short, beside=chosen is not None
            )
        attention.attend(step, cache, self.tails, queries, keys, values, outputs, self.scale, chosen)
        if self.tails is not None and not short:
            kvarn.write(step, cache, self.tails, keys, values, seal=False, keep=True)
