"""Watches an engine's layers, and notes the bytes of weights that each call reads.

A marker kernel goes before and after each call, so that a profile shows which kernels were its own.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from sparkserve_mods.lean.product import PackedMatrix
from sparkserve_mods.moe.method import PackedExpertsMethod

MARKER = "spin_kernel"
HYPER_CONNECTIONS, REST, EXPERTS = "Hyper-connections", "Routing, norms, sampling", "Routed experts"

_LINEAR_GROUPS = {
    r"\.indexer\.": "Indexer",
    r"\.compressor\.": "Compressors",
    r"\.attn\.": "Attention projections",
    r"shared_experts": "Shared experts",
    r"\.gate$": REST,
}
_LOOKED_UP = re.compile(r"embed_tokens|tid2eid|hash_indices|markov_w1|confidence_head")
"""A step takes a few rows of these, or nothing."""


@dataclass
class Reading:
    group: str
    size: float
    readers: int = 1
    """How many of the call's kernels read the weights."""
    experts: int | None = None


class Watch:
    def __init__(self, target: nn.Module, drafter: nn.Module | None) -> None:
        self._target, self._drafter = target, drafter
        self._models = [model for model in (target, drafter) if model is not None]
        self._watched: set[int] = set()
        self.readings: list[Reading] = []

    def unwatched(self) -> dict[str, int]:
        """By group: the bytes of the weights that no noted call has read. Each step reads those once."""
        sizes = {HYPER_CONNECTIONS: 0, REST: 0}
        for name, parameter in (entry for model in self._models for entry in model.named_parameters()):
            if id(parameter) not in self._watched and not _LOOKED_UP.search(name):
                sizes[HYPER_CONNECTIONS if "hc_" in name else REST] += parameter.nbytes
        return sizes

    @contextmanager
    def noting(self) -> Iterator[None]:
        self.readings, multiply = [], PackedMatrix.multiply

        def packed_instead(packed: PackedMatrix, *arguments: Any) -> torch.Tensor:
            self.readings[-1].size = packed.nbytes
            return multiply(packed, *arguments)

        with ExitStack() as changes:
            changes.enter_context(patch.object(PackedMatrix, "multiply", packed_instead))
            for owner, name, describe in self._calls():
                changes.enter_context(patch.object(owner, name, self._marked(getattr(owner, name), describe)))
            yield

    def _calls(self) -> Iterator[tuple[Any, str, Callable[..., Reading]]]:
        for model in self._models:
            drafting = model is self._drafter
            for name, layer in model.named_modules():
                if isinstance(method := getattr(layer, "quant_method", None), PackedExpertsMethod):
                    yield (
                        method,
                        "apply",
                        partial(self._experts, "Drafter's experts" if drafting else EXPERTS),
                    )
                elif isinstance(layer, LinearBase) and not _LOOKED_UP.search(name):
                    call = "grouped_forward" if hasattr(layer, "grouped_forward") else "forward"
                    group = "Drafter's dense layers" if drafting else _linear_group(name)
                    yield layer, call, partial(self._linear, group, layer)
                elif isinstance(layer, LogitsProcessor):
                    yield layer, "_apply_head", partial(self._head, model)
            if hasattr(model, "apply_markov_bias_gathered"):
                yield model, "apply_markov_bias_gathered", self._candidates

    def _marked(self, call: Callable[..., Any], describe: Callable[..., Reading]) -> Callable[..., Any]:
        def marked(*arguments: Any, **options: Any) -> Any:
            self.readings.append(describe(*arguments, **options))
            torch.cuda._sleep(1)
            result = call(*arguments, **options)
            torch.cuda._sleep(1)
            return result

        return marked

    def _size(self, layer: nn.Module) -> int:
        parameters = list(layer.parameters(recurse=False))
        self._watched.update(map(id, parameters))
        return sum(parameter.nbytes for parameter in parameters)

    def _linear(self, group: str, layer: nn.Module, *_: Any, **__: Any) -> Reading:
        return Reading(group, self._size(layer))

    def _head(self, model: nn.Module, head: nn.Module, *_: Any) -> Reading:
        group = (
            "Head" if model is self._target else "Drafter's head" if head is model.lm_head else "Markov bias"
        )
        return Reading(group, self._size(head))

    def _candidates(self, *arguments: torch.Tensor) -> Reading:
        table = self._drafter.model.markov_head.markov_w2
        return Reading("Markov bias", self._size(table) / len(table.weight) * arguments[-1].numel())

    def _experts(self, group: str, *, layer: nn.Module, topk_ids: torch.Tensor, **_: Any) -> Reading:
        method = layer.quant_method
        own = method.parameters(layer).values()
        self._watched.update(map(id, own))
        distinct = len(set(method.routing[: len(topk_ids)].cpu().flatten().tolist()))
        size = sum(parameter.nbytes for parameter in own) / self._target.config.n_routed_experts
        return Reading(group, distinct * size, readers=2, experts=distinct)


def _linear_group(name: str) -> str:
    return next(group for pattern, group in _LINEAR_GROUPS.items() if re.search(pattern, name))
