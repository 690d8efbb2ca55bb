"""Loads a model so that nothing can go missing unnoticed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts

from sparkserve_mods.deepseek_v4.audit import Audit, abridge
from sparkserve_mods.deepseek_v4.layout import Expected
from sparkserve_mods.deepseek_v4.quantization import LoadError, PackedExpertsConfig, off_the_file
from sparkserve_mods.moe.tensors import DTYPE_NAMES

Weights = Iterable[tuple[str, torch.Tensor]]

# vLLM configures only the loggers under its own name.
logger = init_logger(f"vllm.{__name__}")


def following_the_index(weights: Weights, settled: Mapping[str, Path]) -> Weights:
    """Take each `settled` tensor from its shard alone. vLLM gives every copy, and not where it came from."""
    yield from (entry for entry in weights if entry[0] not in settled)
    for shard in sorted(set(settled.values())):
        with safe_open(shard, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name, path in settled.items() if path == shard)


def load_strictly(
    model: torch.nn.Module,
    config: PackedExpertsConfig,
    table: Mapping[str, Expected],
    weights: Weights,
    stock_loader: Callable[[Weights], set[str]],
    borrowed: Iterable[str] = (),
) -> set[str]:
    """Place the routed experts, pass the other tensors to `stock_loader`, and return the names loaded.

    Completeness is judged once, after the stream has ended: every tensor of `table` must have come,
    and every parameter but the `borrowed` ones must have been written.
    """
    form = config.form
    audit = Audit(form, table)
    experts = _routed_experts(getattr(model, "language_model", model))
    copies: dict[str, tuple[str, bytes]] = {}

    def dense_weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            dtype = DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
            expected = audit.admit(name, dtype, tuple(tensor.shape))
            if audit.faults:
                raise LoadError.listing(form, audit.faults)
            if expected is None or expected.rows == ():
                continue
            if fault := _value_fault(name, tensor, model.config.n_routed_experts, config.is_scale_e8m0):
                raise LoadError.listing(form, [f"{name} {fault}"])
            if expected.copy_of:
                digest = hashlib.sha256(tensor.cpu().contiguous().numpy()).digest()
                first, known = copies.setdefault(expected.copy_of, (name, digest))
                if digest != known:
                    raise LoadError.listing(
                        form, [f"{name} differs from {first}, of which it should be a copy"]
                    )
                if first != name:
                    continue
            if expected.slot is None:
                yield name, tensor[list(expected.rows)] if expected.rows else off_the_file(tensor)
            elif (layer := experts.get(expected.slot.layer)) is not None:
                start = {"start": expected.start} if expected.start else {}
                layer.quant_method.place(layer, name, expected.slot, tensor, **start)

    loaded = stock_loader(dense_weights())
    if missing := audit.missing():
        raise LoadError.listing(form, missing)
    placed = {
        id(parameter)
        for layer in experts.values()
        for parameter in layer.quant_method.parameters(layer).values()
    }
    parameters = dict(model.named_parameters())
    loaded |= {name for name, parameter in parameters.items() if id(parameter) in placed}
    if unset := sorted(parameters.keys() - loaded - set(borrowed)):
        raise LoadError.listing(form, [f"no tensor was loaded into {name}" for name in unset])
    if audit.unused:
        logger.warning("Ignored tensors that the model has no use for: %s", ", ".join(abridge(audit.unused)))
    for layer in experts.values():
        layer.quant_method.verified = True
    logger.info("Checked and loaded all %d %s tensors.", len(table), form.quant_method)
    return loaded


def _routed_experts(model: torch.nn.Module) -> dict[int, RoutedExperts]:
    """By layer number. Under pipeline parallelism the other ranks' layers have none."""
    return {
        number: module
        for number, layer in enumerate(model.model.layers)
        for module in layer.modules()
        if isinstance(module, RoutedExperts)
    }


def _value_fault(name: str, tensor: torch.Tensor, experts: int, scales_are_exponents: bool) -> str | None:
    if name.endswith(".tid2eid") and not 0 <= int(tensor.min()) <= int(tensor.max()) < experts:
        return f"routes tokens to experts outside 0 to {experts - 1}"
    rounded = name.endswith(".scale") and scales_are_exponents and tensor.dtype == torch.float32
    if rounded and not torch.equal(tensor.to(torch.float8_e8m0fnu).float(), tensor):
        return (
            "holds scales that are not powers of two, which vLLM would round; "
            """add --hf-overrides '{"expert_dtype": "fp8"}'"""
        )
    return None
