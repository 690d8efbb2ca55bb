"""What the benchmark finds, and how a GB10's step is estimated from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkserve.probe.limits.budget import GB10_READ_GB_S


@dataclass(frozen=True)
class Group:
    """One decode step's share of a kind of work. Its kernels are timed one at a time, outside any graph."""

    name: str
    gb: float
    launches: float
    ms: float
    ms_on_48_sms: float
    gb10_estimate_ms: float


@dataclass(frozen=True)
class Step:
    configuration: str
    step_ms: float
    """In CUDA graphs, by the clock."""
    launches: float
    idle_ms: float
    prefill_ms: float
    distinct_experts: float
    """The mean of the target's layers."""
    groups: list[Group]
    packed_shapes: list[list[int]]
    """Bits, parts, outputs and inputs of each kind of packed layer."""

    @property
    def gb(self) -> float:
        return sum(group.gb for group in self.groups)

    @property
    def gb10_estimate_ms(self) -> float:
        return sum(group.gb10_estimate_ms for group in self.groups)


@dataclass(frozen=True)
class Product:
    name: str
    bits: int
    read_microseconds: float
    """What a GB10 needs for the packed weights."""
    microseconds: dict[str, float]
    """On 48 SMs, by rows."""


def read_microseconds(size: float) -> float:
    return size / GB10_READ_GB_S / 1e3


def estimate_microseconds(size: float, kernels: Sequence[float], readers: int) -> float:
    """Of kernels that ran on 48 SMs, whose `readers` longest read `size` bytes between them."""
    reading = sum(sorted(kernels, reverse=True)[:readers])
    return sum(kernels) - reading + max(reading, read_microseconds(size))
