"""A vLLM worker for the whole model with random weights, whose routing is as repetitive as a real one's."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker import gpu_worker

from sparkserve_mods.lean.methods import PackedCopy
from sparkserve_mods.moe.layer import Layer, prepare
from sparkserve_mods.moe.method import PackedExpertsMethod
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.tensors import tensors_of
from tests.support.random_weights import fill

SHARE_VARIABLE = "SPARKSERVE_BENCHMARK_SHARE"
NEW_EXPERTS = (6, 4, 4, 3, 3, 2)
"""Of each row of a step: 22 in all, and 20 for the drafter's five. Random routers would choose about 34."""
_WORTH_SHARING = 4 << 20


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        with ExitStack() as changes:
            changes.enter_context(patch.object(DummyModelLoader, "load_weights", _load))
            if os.environ.get(SHARE_VARIABLE):
                changes.enter_context(register_module_parameter_registration_hook(partial(_share, {})))
                changes.enter_context(patch.object(PackedCopy, "pack", _packing_once()))
                changes.enter_context(patch("sparkserve_mods.moe.method.prepare", partial(_prepare_once, {})))
            super().load_model(**options)


def _load(_loader: Any, model: torch.nn.Module, _config: Any) -> None:
    fill(model)
    random = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedExpertsMethod):
            method.verified = False  # spares the kernels' self-test
            experts = torch.randperm(model.config.n_routed_experts, generator=random)
            ends = torch.tensor(NEW_EXPERTS).cumsum(0)
            method.routing = torch.stack([experts[end - layer.top_k : end] for end in ends]).int().cuda()
            method.apply = partial(_with_routing, method.apply, method.routing)


def _with_routing(
    apply: Any, routing: torch.Tensor, *, topk_ids: torch.Tensor, **others: Any
) -> torch.Tensor:
    """The router still runs, but in a decode step its choice is replaced."""
    return apply(topk_ids=routing[: len(topk_ids)] if len(topk_ids) <= len(routing) else topk_ids, **others)


def _share(known: dict[Any, torch.Tensor], layer: torch.nn.Module, name: str, parameter: Any) -> None:
    """Give like layers the same memory. A layer is several times the GPU's cache, so the times stay."""
    if parameter is not None and parameter.nbytes >= _WORTH_SHARING and not hasattr(layer, name):
        key = (type(layer), name, parameter.shape, parameter.dtype)
        parameter.data = known.setdefault(key, parameter.data)


def _prepare_once(known: dict[int, Layer], experts: Experts, **options: Any) -> Layer:
    address = max(tensors_of(experts).values(), key=lambda tensor: tensor.nbytes).data_ptr()
    if address not in known:
        known[address] = prepare(experts, **options)
    return known[address]


def _packing_once() -> Any:
    known, pack = {}, PackedCopy.pack

    def shared(method: PackedCopy, layer: torch.nn.Module) -> None:
        if (key := (layer.weight.data_ptr(), layer.weight.shape, method.bits)) not in known:
            pack(method, layer)
            known[key] = method.packed
        method.packed = known[key]

    return shared
