"""Finds out where vLLM's own loaders put each matrix, by watching them copy it.

Every architecture renames, fuses and shards its weights in its own way. So each EXL3 matrix is offered as an
ordinary `.weight` whose memory is never touched, and each layer that may stay packed has a `weight` without
memory. A copy from a slice of one to a slice of the other says which outputs and inputs belong where, and
the packed tensors go there instead. If a loader does anything else with a matrix, it gets the real values.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparkserve_mods.exl3.inventory import BLOCK
from sparkserve_mods.exl3.pieces import Matrix, Piece, width

_NOTE = "exl3_note"
"""An attribute of a storage, which all of a tensor's views share."""
_aten = torch.ops.aten


@dataclass
class Use:
    """What became of an offered matrix."""

    name: str
    inputs: int
    outputs: int
    decoded: bool = False
    joined: bool = False
    """To others, which ranks then share out as one."""
    used_inputs: int = 0
    used_outputs: int = 0

    def is_too_large(self, ranks: int) -> bool:
        """Whether more than padding is left over. vLLM's loaders take their share of any larger tensor."""
        left = self.inputs - ranks * self.used_inputs, self.outputs - ranks * self.used_outputs
        return self.used_outputs > 0 and not self.joined and max(left) >= BLOCK


class _Offer(NamedTuple):
    """An offered tensor keeps a list of these, one below the other, for as long as it lives."""

    matrix: Matrix
    use: Use


@dataclass
class Collector:
    """What has been copied into a weight that has no memory."""

    name: str
    outputs: int
    inputs: int
    device: torch.device
    dtype: torch.dtype
    pieces: dict[int, Piece] = field(default_factory=dict)
    """By their first output."""
    cleared: set[range] = field(default_factory=set)

    def placeholder(self) -> torch.Tensor:
        # Not the model's dtype, so that vLLM takes the layer for a quantized one. Nor a narrower one, which
        # it would warn of at every copy.
        tensor = torch.empty(self.outputs, self.inputs, dtype=torch.float64, device="meta")
        setattr(tensor.untyped_storage(), _NOTE, self)
        return tensor

    def in_order(self) -> list[Piece]:
        """The pieces side by side, with unquantized neighbours joined. Raises ValueError on a gap."""
        result: list[Piece] = []
        done = 0
        for start, piece in [*sorted(self.pieces.items()), (self.outputs, None)]:
            found = [] if piece is None else [piece]
            if start < done:
                raise ValueError(f"two tensors were loaded into output {start} of {self.name}")
            if start > done:
                if not any(done in span and start <= span.stop for span in self.cleared):
                    raise ValueError(
                        f"no tensor was loaded into outputs {done} to {start - 1} of {self.name}"
                    )
                found.insert(0, torch.zeros(start - done, self.inputs, dtype=self.dtype, device=self.device))
            for each in found:
                done += width(each)
                if result and isinstance(each, torch.Tensor) and isinstance(result[-1], torch.Tensor):
                    each = torch.cat([result.pop(), each])
                result.append(each)
        return result


def _note_of(tensor: torch.Tensor) -> Any:
    return getattr(tensor.untyped_storage(), _NOTE, None)


class Tracer(TorchDispatchMode):
    """Active while a model loads. It also notes which tensors were written at all."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._device, self._dtype = device, dtype
        self._written: set[int] = set()
        self.uses: list[Use] = []

    def offer(self, name: str, matrix: Matrix) -> torch.Tensor:
        """A weight `[outputs, inputs]` that stands for the matrix. Untouched memory costs nothing."""
        self.uses.append(Use(name, len(matrix.suh), len(matrix.svh)))
        return self._stand_in([_Offer(matrix, self.uses[-1])])

    def _stand_in(self, offers: list[_Offer]) -> torch.Tensor:
        outputs = sum(each.use.outputs for each in offers)
        tensor = torch.empty(outputs, offers[0].use.inputs, dtype=self._dtype, device="cpu")
        setattr(tensor.untyped_storage(), _NOTE, offers)
        return tensor

    def was_written(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._written

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            result = func(*args, **kwargs)
            # Some views, such as `contiguous`, may turn out to be copies.
            if all(_note_of(each) is _note_of(args[0]) for each in tree_leaves(result)):
                return result
        stacks = func is _aten.cat.default and not any(args[1:]) and all(map(_is_whole_offer, args[0]))
        if stacks and len({each.shape[1] for each in args[0]}) == 1:
            offers = [offer for each in args[0] for offer in _note_of(each)]
            for offer in offers:
                offer.use.joined = True
            return self._stand_in(offers)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if tensors and isinstance(collector := _note_of(tensors[0]), Collector):
            self._collect(collector, func, *args)
            return args[0]
        for tensor in tensors:
            if isinstance(note := _note_of(tensor), Collector):
                raise ValueError(f"the model's loader reads {note.name}, which stays packed")
            self._decode(tensor)
        if func._schema.is_mutable and tensors:
            self._written.add(tensors[0].untyped_storage().data_ptr())
        return func(*args, **kwargs)

    def _collect(
        self, collector: Collector, func: Any, target: torch.Tensor, source: Any = 0, *_: Any
    ) -> None:
        first, partway = divmod(target.storage_offset(), collector.inputs)
        whole_rows = not partway and target.is_contiguous() and target.shape[1:] == (collector.inputs,)
        clears = func is _aten.zero_.default or (func is _aten.fill_.Scalar and source == 0)
        if not whole_rows or not (clears or func is _aten.copy_.default):
            raise ValueError(f"the model's loader applies {func} to {collector.name}, which stays packed")
        if clears:
            collector.cleared.add(range(first, first + len(target)))
        elif source.shape != target.shape:
            raise ValueError(
                f"{list(source.shape)} weights do not fill {list(target.shape)} of {collector.name}"
            )
        elif len(target):
            for piece in self._pieces(collector, source):
                collector.pieces[first] = piece
                first += width(piece)

    def _pieces(self, collector: Collector, source: torch.Tensor) -> list[Piece]:
        offers = _note_of(source)
        if not (offers and source.stride() == (offers[0].use.inputs, 1)):
            self._decode(source)
            return [source.clone(memory_format=torch.contiguous_format).to(collector.device, collector.dtype)]
        (first, column), (rows, columns) = divmod(source.storage_offset(), source.stride(0)), source.shape
        pieces: list[Piece] = []
        for matrix, use in offers:
            if own := range(max(first, 0), min(first + rows, use.outputs)):
                use.used_inputs, use.used_outputs = columns, use.used_outputs + len(own)
                part = matrix.cut(slice(own.start, own.stop), slice(column, column + columns))
                pieces.append(part.copied_to(collector.device))
            first -= use.outputs
        return pieces

    def _decode(self, tensor: torch.Tensor) -> None:
        """Give an offered tensor its real values."""
        if offers := _note_of(tensor):
            weights = [each.matrix.copied_to(self._device).weight(self._dtype) for each in offers]
            whole = torch.empty(0, dtype=self._dtype, device="cpu").set_(tensor.untyped_storage())
            whole.copy_(torch.cat(weights).flatten())
            for each in offers:
                each.use.decoded = True
            delattr(tensor.untyped_storage(), _NOTE)


def _is_whole_offer(tensor: torch.Tensor) -> bool:
    if not isinstance(offers := _note_of(tensor), list):
        return False
    shape = sum(each.use.outputs for each in offers), offers[0].use.inputs
    return tensor.shape == shape and tensor.is_contiguous()
