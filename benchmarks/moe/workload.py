"""The layer, inputs and timing method that every contender shares."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from sparkserve_mods.moe import reference, synthetic
from sparkserve_mods.moe.exl3 import MixedExl3Experts
from sparkserve_mods.moe.reference import Experts
from sparkserve_mods.moe.tensors import tensors_of

EXPERTS, HIDDEN, WIDTH, TOP_K, LIMIT = 256, 4096, 2048, 6, 10.0
BATCHES = {1: 64, 6: 32, 24: 16, 48: 16, 512: 4, 4096: 4}
"""Rows, and how many different inputs and routings are timed at that size."""
SKEWS = {"uniform": 0.0, "skewed": 1.0}
COPIES = 4
"""Successive calls use different copies of the weights, so that none finds its experts in the cache."""

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


Drawn = tuple[int, str, list[Batch]]
"""A `Case` before any weights."""


@dataclass(frozen=True)
class Case:
    rows: int
    routing: str
    batches: list[Batch]
    expected: tuple[torch.Tensor, torch.Tensor]
    """The reference's output for the first and the last batch."""

    @property
    def distinct_experts(self) -> float:
        return statistics.mean(len(batch.ids.unique()) for batch in self.batches)

    def bytes_read(self, sizes: torch.Tensor) -> float:
        """Of the distinct experts, each of which has its size in `sizes`."""
        return statistics.mean(int(sizes[batch.ids.cpu().unique()].sum()) for batch in self.batches)


@dataclass(frozen=True)
class Contender:
    name: str
    bind: Callable[[int, Batch], Call]
    """From a copy's number and a batch to the timed call. What this does itself is not timed."""
    rows: range = range(1, 1 << 20)
    capturable: bool = True
    tolerance: float = 1e-2
    stream: torch.cuda.Stream | None = None
    """Where to capture and run it, if not on the whole GPU."""


@dataclass(frozen=True)
class Timing:
    microseconds: float
    error: float


def clone(experts: Experts) -> Experts:
    return dataclasses.replace(
        experts, **{name: tensor.clone() for name, tensor in tensors_of(experts).items()}
    )


def draw(sizes: Sequence[int], generator: torch.Generator) -> list[Drawn]:
    def batch(rows: int, skew: float) -> Batch:
        x = torch.randn(rows, HIDDEN, generator=generator, device="cuda").bfloat16()
        return Batch(x, *synthetic.routing(rows, EXPERTS, TOP_K, generator, skew))

    return [
        (rows, routing, [batch(rows, skew) for _ in range(BATCHES[rows])])
        for routing, skew in SKEWS.items()
        for rows in sizes
    ]


def expert_bytes(experts: Experts) -> torch.Tensor:
    """The size of each expert."""
    tensors = tensors_of(experts)
    if not isinstance(experts, MixedExl3Experts):
        return torch.full((EXPERTS,), sum(tensor.nbytes for tensor in tensors.values()) // EXPERTS)
    scales = sum(tensor.nbytes for name, tensor in tensors.items() if not name.endswith("trellis"))
    return torch.tensor(experts.rates, dtype=torch.float64).sum(1) * (HIDDEN * WIDTH // 8) + scales // EXPERTS


def make_cases(experts: Experts, drawn: list[Drawn]) -> list[Case]:
    # One call for all, because the reference spends its time on dequantizing.
    checked = [batches[i] for _, _, batches in drawn for i in (0, -1)]
    joined = (torch.cat([getattr(b, field) for b in checked]) for field in ("x", "ids", "weights"))
    expected = reference.forward(experts, *joined, LIMIT).split([len(b.x) for b in checked])
    return [Case(*case, expected[2 * i : 2 * i + 2]) for i, case in enumerate(drawn)]


def measure(contender: Contender, case: Case) -> Timing:
    """The median time of one call, from replays of a graph that holds one call for each batch."""
    calls = [contender.bind(i % COPIES, batch) for i, batch in enumerate(case.batches)]
    outputs: list[torch.Tensor] = []

    def run_all() -> None:
        outputs[:] = [call() for call in calls]

    run_all()
    replay = run_all
    if contender.capturable:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=contender.stream):
            run_all()
        replay = graph.replay
    for output in outputs:
        output.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(contender.stream):
        microseconds = median_microseconds(replay) / len(calls)
    found = torch.cat((outputs[0], outputs[-1]))
    return Timing(microseconds, reference.relative_error(found, torch.cat(case.expected)))


def median_microseconds(function: Callable[[], object]) -> float:
    """Of 5 to 31 runs after one to warm up; as many as fit into a fifth of a second."""
    function()
    times: list[float] = []
    while len(times) < 5 or (len(times) < 31 and sum(times) < 2e5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def kernel_microseconds(calls: list[Call]) -> dict[str, float]:
    """Each kernel's mean time in one call, as PyTorch's profiler sees it.

    A kernel that starts early is counted from the end of the one before it.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    spans = sorted((event.time_range.end, event.time_range.start, event.name) for event in events)
    times: dict[str, float] = {}
    for (previous_end, _, _), (end, start, name) in itertools.pairwise([(0.0, 0.0, ""), *spans]):
        times[name] = times.get(name, 0.0) + (end - max(start, previous_end)) / len(calls)
    return times


@triton.jit
def _read(source, sums, BLOCK: tl.constexpr):
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(source + block * BLOCK + tl.arange(0, BLOCK))))


def ceilings() -> tuple[float, float]:
    """The GB/s that this GPU reads and the TFLOP/s that it multiplies, at best, on random data."""
    block, size = 8192, 8192
    data = torch.rand(1 << 30, device="cuda")
    sums = data.new_empty(len(data) // block)
    read = median_microseconds(lambda: _read[(len(sums),)](data, sums, block, num_warps=8))
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    return data.nbytes / read / 1e3, 2 * size**3 / median_microseconds(lambda: matrix @ matrix) / 1e6
