"""Loads a checkpoint in exllamav3's layout into any model, so that nothing can go missing unnoticed."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.model_executor.layers.linear import LinearBase, StackedColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from sparkserve_mods.exl3.check import METHOD
from sparkserve_mods.exl3.config import LOAD_FORMATS, NAME, BlockMethod, checkpoint_inventory
from sparkserve_mods.exl3.experts import marker_problem
from sparkserve_mods.exl3.inventory import Inventory, Place, padded
from sparkserve_mods.exl3.linear import Exl3LinearMethod
from sparkserve_mods.exl3.names import Names
from sparkserve_mods.exl3.pieces import Matrix
from sparkserve_mods.exl3.tracing import Tracer
from sparkserve_mods.moe.method import LoadError, off_the_file
from sparkserve_mods.moe.supported import MARKERS
from sparkserve_mods.shards import Slot, abridge

logger = init_logger(f"vllm.{__name__}")

Weights = Iterable[tuple[str, torch.Tensor]]


class Exl3Loader(model_loader.DefaultModelLoader):
    """vLLM's default loader. Other checkpoints load as ever."""

    _load: "_Load | None" = None

    @classmethod
    def register(cls) -> None:
        # `register_model_loader` would warn of each format in every process.
        model_loader._LOAD_FORMAT_TO_MODEL_LOADER.update(dict.fromkeys(LOAD_FORMATS, cls))

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        # Some drafters are built with their target's quantization config, whatever their own files hold.
        if model_config.quantization != NAME and not _layers_with(model, Exl3LinearMethod):
            return super().load_weights(model, model_config)
        if hasattr(model, "exl3_loaded"):
            raise LoadError("The weights are repacked for the kernels, so they cannot be loaded again.")
        model.exl3_loaded = self.enable_weights_track = True
        packed = model_config.quantization == NAME
        inventory = checkpoint_inventory(model_config.model, model_config.revision) if packed else Inventory()
        self._load = _Load(model, model_config, inventory)
        try:
            with self._load.watching():
                super().load_weights(model, model_config)
            self._load.finish()
        finally:
            self._load = None

    def get_all_weights(self, model_config: ModelConfig, model: torch.nn.Module) -> Weights:
        weights = super().get_all_weights(model_config, model)
        return weights if self._load is None else self._load.as_unquantized(weights)

    def track_weights_loading(
        self, model: torch.nn.Module, loaded_weights: Any, quantized: bool = False
    ) -> None:
        if self._load is None:
            super().track_weights_loading(model, loaded_weights, quantized)
        else:
            self._load.reported = set(loaded_weights or ())


class _Load:
    def __init__(self, model: torch.nn.Module, config: ModelConfig, inventory: Inventory) -> None:
        self.reported: set[str] = set()
        """The parameters that the model says it has loaded."""
        self._model, self._inventory = model, inventory
        self._config = config.hf_config
        self._is_drafter = config.runner_type == "draft"
        device = next(each.device for each in model.parameters() if not each.is_meta)
        self._tracer = Tracer(device, config.dtype)
        if inventory.has_packed_head and not self._is_drafter:
            _adopt_heads(model)
        self._experts: dict[str, torch.nn.Module] = {}
        for layer in _layers_with(model, BlockMethod):
            block = layer.quant_method.block.name
            if (other := self._experts.setdefault(block, layer)) is not layer:
                raise LoadError.of(METHOD, [f"{block} fits both {other.layer_name} and {layer.layer_name}"])
        self._placed: set[str] = set()
        self._current: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the model's loader, and name the tensor at which it fails."""
        for layer in self._model.modules():
            _accept_padding(layer)
        try:
            with self._tracer:
                yield
        except LoadError:
            raise
        except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError) as error:
            if self._current is None or isinstance(error, torch.OutOfMemoryError):
                raise
            problem = f"vLLM's {type(self._model).__name__} has no place for {self._current}"
            raise LoadError.of(METHOD, [f"{problem} ({type(error).__name__}: {str(error)[:300]})"]) from error

    def as_unquantized(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """Place the routed experts, and pass the rest on as an unquantized checkpoint would have it."""
        inventory = self._inventory
        stored = {*inventory.plain, *(f"{name}.weight" for name in inventory.dense)}
        parameters = [name for name, _ in self._model.named_parameters(remove_duplicate=False)]
        names = Names(stored, parameters, self._config)
        dense = self._dense_weights(weights)
        while True:
            # Reading the files and placing the experts is millions of small steps, which need no watching.
            with _disable_current_modes():
                entry = next(dense, None)
            if entry is None:
                return
            self._current = f"{entry[0]} of shape {list(entry[1].shape)}"
            yield from names.original(*entry)
            self._current = None

    def _dense_weights(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        inventory = self._inventory
        waiting: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in weights:
            owner, _, part = name.rpartition(".")
            if place := inventory.places.get(owner):
                self._place(name, place, part, tensor)
                continue
            if (matrix := inventory.matrices.get(owner)) and part in matrix.parts:
                if part in MARKERS and (problem := marker_problem(name, part, tensor)):
                    raise LoadError.of(METHOD, [problem])
                parts = waiting.setdefault(owner, {})
                # Some load formats use a tensor's memory again as soon as the next is asked for.
                parts[part] = tensor if tensor.is_cpu else tensor.clone()
                if len(parts) < len(matrix.parts):
                    continue
                del waiting[owner]
                whole = Matrix.whole(parts["trellis"], parts["suh"], parts["svh"], matrix.codebook)
                yield f"{owner}.weight", self._tracer.offer(owner, whole)
            else:
                yield name, off_the_file(tensor)

    def _place(self, name: str, place: Place, part: str, tensor: torch.Tensor) -> None:
        if (layer := self._experts.get(place.block)) is None:
            return  # the drafter's, the target's or another pipeline stage's
        method = layer.quant_method
        if name not in method.block.tensors:
            raise LoadError.of(METHOD, [f"{name} is an expert tensor that has no place in the layout"])
        if part in MARKERS:
            slot = Slot(0, part)
        elif place.projection == "down":
            slot = Slot(0, f"w2_{part}", (place.expert,), {"trellis": 0, "suh": 0}.get(part))
        else:
            within = place.expert, method.block.projections.index(place.projection)
            slot = Slot(0, f"w13_{part}", within, {"trellis": 1, "svh": 0, "bias": 0}.get(part))
        method.place(layer, name, slot, tensor)
        self._placed.add(name)

    def finish(self) -> None:
        """Judge completeness, once, and give each layer its weights."""
        group = get_tp_group()
        problems = [
            f"{each.name} is {each.inputs} x {each.outputs}, which is larger than the model's layer"
            for each in self._tracer.uses
            # A later rank may have a smaller share.
            if group.rank_in_group == 0 and each.is_too_large(group.world_size)
        ]
        for layer in self._experts.values():
            problems += [
                f"{name} was not read" for name in sorted(layer.quant_method.block.tensors - self._placed)
            ]
        problems += [f"no tensor was loaded into {name}" for name in self._unset_parameters()]
        for layer in _layers_with(self._model, Exl3LinearMethod):
            try:
                layer.quant_method.settle(layer, may_be_absent=self._is_borrowed(layer))
            except ValueError as problem:
                problems.append(str(problem))
        if problems:
            raise LoadError.of(METHOD, problems)
        for layer in self._experts.values():
            layer.quant_method.verified = True
        if decoded := [each.name for each in self._tracer.uses if each.decoded]:
            logger.warning(
                "vLLM needs these matrices unpacked, in 16 bits a weight: %s", ", ".join(abridge(decoded))
            )
        logger.info(
            "Checked and loaded %d dense EXL3 matrices and %d layers of EXL3 experts.",
            sum(bool(each.decoded or each.used_outputs) for each in self._tracer.uses),
            len(self._experts),
        )

    def _is_borrowed(self, layer: torch.nn.Module) -> bool:
        """Whether vLLM may replace the layer with the target's after the load."""
        return self._is_drafter and isinstance(layer, VocabParallelEmbedding)

    def _unset_parameters(self) -> Iterator[str]:
        """Those with memory. A placeholder's collector knows its own gaps."""
        everywhere = self._model.named_parameters(remove_duplicate=False)
        seen = {id(parameter) for name, parameter in everywhere if name in self.reported}
        for layer in self._experts.values():
            seen.update(map(id, layer.quant_method.parameters(layer).values()))
        for prefix, layer in self._model.named_modules():
            if isinstance(layer, StackedColumnParallelLinear):
                yield from (f"{prefix}.{shard}" for shard in layer.pop_missing_shards())
            for name, parameter in layer.named_parameters(prefix, recurse=False):
                skipped = parameter.is_meta or not parameter.numel() or self._is_borrowed(layer)
                if not (skipped or id(parameter) in seen or self._tracer.was_written(parameter)):
                    seen.add(id(parameter))
                    yield name


def _layers_with(model: torch.nn.Module, method: type) -> list[torch.nn.Module]:
    return [layer for layer in model.modules() if isinstance(getattr(layer, "quant_method", None), method)]


def _adopt_heads(model: torch.nn.Module) -> None:
    """Let a head stay packed although its model, as Qwen3-Next does, built it without the quantization."""
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for name, layer in model.named_modules():
        unquantized = (
            isinstance(layer, ParallelLMHead) and type(layer.quant_method) is UnquantizedEmbeddingMethod
        )
        if unquantized and owners[id(layer.weight)] == 1 and layer.params_dtype == torch.bfloat16:
            layer.quant_method = Exl3LinearMethod(name)
            sizes = layer.input_size, layer.output_partition_sizes, layer.input_size, layer.output_size
            with layer.weight.device:
                layer.quant_method.create_weights(
                    layer, *sizes, layer.params_dtype, weight_loader=layer.weight_loader
                )


def _accept_padding(layer: torch.nn.Module) -> None:
    """Let the layer's parameters take tensors that exllamav3 has padded.

    A fused layer's loader takes its share from the start of each tensor, so there the outputs may stay.
    """
    if isinstance(layer, LinearBase):
        outputs, inputs = layer.output_size, layer.input_size
    elif isinstance(layer, ParallelLMHead):
        outputs, inputs = layer.org_vocab_size, layer.embedding_dim
    elif isinstance(layer, torch.nn.Linear):
        outputs, inputs = layer.out_features, layer.in_features
    else:
        return
    for name, sizes in (("weight", (outputs, inputs)), ("bias", (outputs,))):
        if (parameter := getattr(layer, name, None)) is not None:
            loader = getattr(parameter, "weight_loader", default_weight_loader)
            parameter.weight_loader = partial(_load_trimmed, loader, sizes)


def _load_trimmed(
    loader: Callable[..., Any],
    sizes: tuple[int, ...],
    param: Any,
    loaded_weight: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_shard = any(each is not None for each in (*args, *kwargs.values()))
    for axis, size in enumerate(sizes if loaded_weight.dim() == len(sizes) else ()):
        if loaded_weight.shape[axis] == padded(size) != size and (axis or not is_shard):
            loaded_weight = loaded_weight.narrow(axis, 0, size)
    return loader(param, loaded_weight, *args, **kwargs)
