"""A vLLM worker whose dummy weights are of a working size. vLLM's own send all tokens to the same experts."""

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker import gpu_worker

from sparkserve_mods.deepseek_v4.quantization import PackedExpertsMethod
from sparkserve_mods.moe import synthetic
from sparkserve_mods.moe.exl3 import Exl3Experts, MixedExl3Experts
from sparkserve_mods.moe.hybrid import HybridExperts
from sparkserve_mods.moe.mxfp4 import Mxfp4Experts

_MAKERS = {
    Exl3Experts: synthetic.exl3_experts,
    HybridExperts: synthetic.hybrid_experts,
    Mxfp4Experts: synthetic.mxfp4_experts,
}


class Worker(gpu_worker.Worker):
    def load_model(self, **options):
        DummyModelLoader.load_weights = lambda loader, model, config: fill(model)
        super().load_model(**options)


def _like(experts, random):
    sizes = (experts.hidden, experts.width, random)
    if isinstance(experts, MixedExl3Experts):
        return synthetic.mixed_exl3_experts(experts.rates, *sizes, experts.codebook)
    return _MAKERS[type(experts)](experts.count, *sizes)


def fill(model):
    random, packed = torch.Generator("cuda").manual_seed(0), set()
    for layer in model.modules():
        if isinstance(method := getattr(layer, "quant_method", None), PackedExpertsMethod):
            own, shape = method.parameters(layer), method.experts(layer)
            experts = _like(shape, random)
            for field, parameter in own.items():
                parameter.data.copy_(getattr(experts, field))
                packed.add(id(parameter))
            method.verified = True  # so that the kernels' self-test runs
    for name, parameter in model.named_parameters():
        data = parameter.data
        if id(parameter) in packed:
            continue
        if "tid2eid" in name or "hash_indices" in name:
            data.copy_(synthetic.routing(len(data), model.config.n_routed_experts, data.shape[1], random)[0])
        elif "weight_scale" in name:
            data.copy_(torch.full(data.shape, 2.0**-6, device="cuda"))
        elif data.dim() == 1:
            data.fill_(1 if "norm" in name else 0.5)
        else:
            unit = data.dtype == torch.float8_e4m3fn or "embed" in name
            values = torch.randn(data.shape, device="cuda", dtype=torch.bfloat16, generator=random)
            data.copy_(values if unit else values / data.shape[1] ** 0.5)
