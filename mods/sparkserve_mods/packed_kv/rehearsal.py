"""Drives a layer with random tokens as vLLM's scheduler would, and compares it with the reference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from sparkserve_mods.packed_kv import reference
from sparkserve_mods.packed_kv.formats import PAGE
from sparkserve_mods.packed_kv.kernels.step import Step
from sparkserve_mods.packed_kv.layer import Layer, Shape


@dataclass(eq=False)
class Request:
    seat: int
    tokens: torch.Tensor
    """[tokens, vectors, head size]: each token's queries, keys, values, index queries and index key."""
    pages: list[int] = field(default_factory=list)
    computed: int = 0


class Rehearsal:
    def __init__(self, shape: Shape, device: torch.device, pages: int = 64, seats: int = 4) -> None:
        self.shape, self.device = shape, device
        self.layer = Layer(shape, shape.head_size**-0.5, seats, device)
        self.cache, self.index_cache = shape.pages(pages, device), shape.index_pages(pages, device)
        self.random = torch.Generator("cpu").manual_seed(0)
        self.free = torch.randperm(pages, generator=self.random, device="cpu").tolist()
        self.widths = [shape.query_heads, shape.heads, shape.heads, shape.heads, 1]

    def tokens(self, count: int) -> torch.Tensor:
        """Random tokens of uneven size, whose channels have uneven sizes and means too."""

        def normal(*size: int) -> torch.Tensor:
            return torch.randn(size, generator=self.random, dtype=torch.float32, device="cpu")

        vectors, channels = sum(self.widths), torch.arange(self.shape.head_size, device="cpu")
        noise = normal(count, vectors, len(channels)) * (0.3 * normal(count, vectors, 1)).exp()
        return (noise * (1 + channels.sin() / 2) + channels.cos() / 4).to(self.device, self.shape.dtype)

    def step(self, counts: Mapping[Request, int], padding: int = 0) -> tuple[Step, torch.Tensor]:
        """Schedule each request's next tokens, and pad the batch as a graph would."""
        slots, rows = [], []
        for request, count in counts.items():
            positions = range(request.computed, request.computed + count)
            while len(request.pages) * PAGE < positions.stop:
                request.pages.append(self.free.pop())
            slots += [request.pages[position // PAGE] * PAGE + position % PAGE for position in positions]
            rows.append(request.tokens[positions.start : positions.stop])
            request.computed += count
        width, nothing = max(len(request.pages) for request in counts), [0] * padding

        def integers(values: list[int] | list[list[int]], dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=self.device)

        tables = [request.pages for request in counts] + [[]] * padding
        step = Step(
            starts=integers(list(accumulate([0, *counts.values(), *nothing]))),
            lengths=integers([request.computed for request in counts] + nothing),
            pages=integers([pages + [0] * (width - len(pages)) for pages in tables]),
            slots=integers(slots + [-1] * padding, torch.int64),
            seats=integers([request.seat for request in counts] + nothing),
            tokens=len(slots) + padding,
            max_new_tokens=max(counts.values()),
            max_length=max(request.computed for request in counts),
        )
        return step, torch.cat([*rows, self.tokens(padding)])

    def forward(self, step: Step, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Run the layer. Returns its outputs, and a sparse layer's choice of blocks."""
        queries, keys, values, index_queries, index_keys = batch.split(self.widths, 1)
        outputs, chosen = torch.full_like(queries, torch.nan), None
        if self.shape.chosen_blocks:
            chosen = self.layer.choose(step, self.index_cache, index_queries, index_keys)
        self.layer.attend(step, self.cache, queries, keys, values, outputs, chosen)
        return outputs, chosen

    def run(self, counts: Mapping[Request, int], padding: int = 0) -> float:
        """Run one step, and return the worst request's relative error."""
        outputs, chosen = self.forward(*self.step(counts, padding))
        errors = [
            self.error(
                request, outputs[end - count : end], None if chosen is None else chosen[end - count : end]
            )
            for (request, count), end in zip(counts.items(), accumulate(counts.values()), strict=True)
        ]
        return max(errors)

    def error(self, request: Request, outputs: torch.Tensor, chosen: torch.Tensor | None) -> float:
        """The relative error of a request's last outputs or, if greater, the share of wrong blocks."""
        shape, count = self.shape, len(outputs)
        sequence = request.tokens[: request.computed].transpose(0, 1)
        queries, keys, values, index_queries, index_keys = sequence.split(self.widths)
        blocks, wrong = None, 0.0
        if chosen is not None:
            index_keys = reference.round_nvfp4(index_keys)
            right = reference.choose_blocks(
                index_queries[:, -count:], index_keys, shape.chosen_blocks, shape.local_blocks
            )
            numbers = torch.arange(right.shape[-1], device=self.device)
            blocks = (chosen.transpose(0, 1)[..., None] == numbers).any(-2)
            wrong = float((blocks != right).sum() / right.sum())
        expected = reference.cached_attention(
            shape.cache_type, queries[:, -count:], keys, values, self.layer.scale, blocks
        )
        error = (outputs.transpose(0, 1) - expected).norm() / expected.norm()
        return max(float(error.nan_to_num(torch.inf)), wrong)
