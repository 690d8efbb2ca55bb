"""A GPU whose tensors have shapes and no data, and whose kernels are called but do nothing.

PyTorch's `meta` device stands in for `cuda`. Every allocation is counted, so that vLLM's memory profile
sees the bytes that PyTorch would hold. A value read back from the device is 0.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")
TOTAL_BYTES = 127_600_524 << 10
"""A Spark's MemTotal."""
PROPERTIES = SimpleNamespace(
    name="NVIDIA GB10",
    major=12,
    minor=1,
    total_memory=TOTAL_BYTES,
    multi_processor_count=48,
    is_integrated=True,
    shared_memory_per_block_optin=101_376,
)
_LARGE_BYTES = 32 << 20
aten = torch.ops.aten


class HollowGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.allocated = self.peak = 0
        self.mapped = 0
        """Bytes taken from the driver directly, as the KV cache's are."""
        self.capturing = False
        self.launches = Counter()
        self.captured = Counter()
        self._storages = set()
        self.operators = {}

    def watch_operators(self):
        """Note the bodies of vLLM's Python operators, of which `meta` would only infer the shapes."""
        register = torch.library.Library.impl

        def impl(library, name, body, *args, **kwargs):
            if library.ns.startswith("vllm"):
                self.operators[f"{library.ns}::{name}"] = body
            register(library, name, body, *args, **kwargs)

        torch.library.Library.impl = impl

    def launch(self, kernel):
        self.launches[kernel] += 1
        self.captured[kernel] += self.capturing

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if body := self.operators.get(func.name()):
            with self, _CudaIsMeta():
                return body(*args, **kwargs)
        if func.overloadpacket in (aten.to, aten.item, aten.is_nonzero):
            with self:  # Inference mode leaves these undivided.
                return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return self._read_back(args[0]).item()
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device", DEVICE) != DEVICE:
            return func(self._read_back(args[0]), **kwargs)
        if func is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0].copy_(self._read_back(args[1]))
        if func is aten.copy_.default and args[0].is_meta and args[0].shape == args[1].shape:
            large = args[1].is_cpu and args[1].nbytes > _LARGE_BYTES
            assert not (large and _in_a_shard(args[1])), "a GB10 must not be made to read a mapped file"
            return args[0]
        if func is aten.clone.default and args[0].is_cpu and _is_borrowed(args[0]):
            return torch.empty_like(args[0], **kwargs)  # Spares reading 80 GB of zeros.
        result = func(*args, **kwargs)
        for tensor in () if func.is_view else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage(), tensor.untyped_storage().nbytes())
        return result

    def _read_back(self, tensor):
        assert not self.capturing, "the device was read while a CUDA graph was being captured"
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")

    def _count(self, storage, size):
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._release, id(storage), size)

    def _release(self, key, size):
        self._storages.remove(key)
        self.allocated -= size

    def install(self):
        """For the rest of this process."""
        self.__enter__()
        _CudaIsMeta().__enter__()
        torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
        torch.Tensor.record_stream = lambda tensor, stream: None
        torch.Tensor.pin_memory = lambda tensor: tensor
        stream = _Stream()
        shared = {
            "current_stream": lambda *_: stream,
            "synchronize": self._synchronize,
            "empty_cache": _nothing,
            "device_count": lambda: 1,
            "memory_allocated": lambda *_: self.allocated,
            "memory_reserved": lambda *_: self.allocated,
            "max_memory_allocated": lambda *_: self.peak,
            "reset_peak_memory_stats": lambda *_: setattr(self, "peak", self.allocated),
            "memory_stats": lambda *_: {
                "allocated_bytes.all.peak": self.peak,
                "allocated_bytes.all.current": self.allocated,
            },
        }
        vars(torch.accelerator).update(
            shared,
            current_device_index=lambda: 0,
            set_device_index=_nothing,
            set_stream=_nothing,
            device_index=lambda _: nullcontext(),
            get_memory_info=lambda *_: (TOTAL_BYTES - self.allocated - self.mapped, TOTAL_BYTES),
        )
        vars(torch.cuda).update(
            shared,
            Stream=_Stream,
            Event=_Event,
            stream=lambda _: nullcontext(),
            MemPool=object,
            use_mem_pool=lambda *_, **__: nullcontext(),
            device=lambda _: nullcontext(),
            current_device=lambda: 0,
            get_device_properties=lambda *_, **__: PROPERTIES,
            get_device_capability=lambda *_: (PROPERTIES.major, PROPERTIES.minor),
            is_current_stream_capturing=lambda: self.capturing,
            CUDAGraph=self._graph,
            graph=self._capture,
            graph_pool_handle=lambda: (0, 1),
            set_per_process_memory_fraction=_nothing,
        )
        torch.Event, torch.Stream = _Event, _Stream
        torch._C._cuda_getCurrentRawStream = lambda index: 0

    def memory_driver(self):
        """CUDA's virtual memory calls. An allocation's handle is its size."""

        def create(size, *_):
            self.mapped += size
            return size

        driver = MagicMock(granularity=lambda *_: 2 << 20, reserve=lambda size: 0, create=create)
        driver.release = lambda size: setattr(self, "mapped", self.mapped - size)
        return driver

    def mapped_tensor(self, size):
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(size, dtype=torch.uint8, device=DEVICE)
        self._count(tensor.untyped_storage(), 0)
        return tensor

    def _synchronize(self, *_):
        assert not self.capturing, "the device was awaited while a CUDA graph was being captured"

    def _graph(self, *_, **__):
        return MagicMock(
            capture_begin=lambda *_, **__: setattr(self, "capturing", True),
            capture_end=lambda: setattr(self, "capturing", False),
        )

    @contextmanager
    def _capture(self, graph, *_, **__):
        graph.capture_begin()
        yield
        graph.capture_end()


class _CudaIsMeta(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _hollow(kwargs["device"])
        if func is torch.Tensor.to:
            args = tuple(map(_hollow, args))
        return func(*args, **kwargs)


def _is_borrowed(tensor):
    return tensor.nbytes >= 4096 and not tensor.untyped_storage().resizable()


def _in_a_shard(tensor):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(".safetensors")]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def _hollow(device):
    return DEVICE if isinstance(device, str | torch.device) and str(device).startswith("cuda") else device


def _nothing(*_, **__):
    pass


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self):
        return True


class _Stream(_Event):
    cuda_stream, device = 0, DEVICE
    wait_stream = wait_event = _nothing

    def record_event(self, event=None):
        return event or _Event()
