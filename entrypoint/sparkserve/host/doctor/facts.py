"""What is known about a host. Sizes are in bytes; None means that the host did not say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    kernel_name: str
    machine: str
    kernel: str
    cores: int | None
    os: str | None
    dgx_name: str | None
    dgx_version: str | None
    kho_off: bool = False
    """Whether the kernel was booted with `kho=off`."""


@dataclass(frozen=True)
class Memory:
    total: int
    available: int
    free: int
    cached: int
    """Page cache, without shared memory."""
    swap: int
    cma_total: int | None
    cma_free: int | None


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: str
    memory_total: int | None
    """None on a GB10, which has no memory of its own."""
    memory_free: int | None

    @property
    def is_gb10(self) -> bool:
        # Some units call themselves JMJWOA-Generic-GPU.
        return "GB10" in self.name.split() or (self.capability == "12.1" and self.memory_total is None)


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    memory: int | None


@dataclass(frozen=True)
class Docker:
    installed: bool
    problem: str | None
    """Why the engine does not answer."""
    version: str | None
    compose: str | None
    has_buildx: bool
    runtimes: tuple[str, ...]
    has_hook: bool
    """Whether the NVIDIA hook behind `--gpus` is installed."""
    has_cdi: bool
    """Whether the device `nvidia.com/gpu=all` is defined."""
    cdi_only: bool
    """Whether the toolkit is forced into CDI mode, which rejects `--gpus`."""
    denied: bool = False
    """Whether the engine's socket is there, and closed to this user."""

    @property
    def has_gpu_runtime(self) -> bool:
        return self.has_hook or self.has_cdi or "nvidia" in self.runtimes


@dataclass(frozen=True)
class Listener:
    address: str
    port: int
    container: str | None


@dataclass(frozen=True)
class Folder:
    path: str
    """With the home folder written as `~`."""
    free: int | None
    writable: bool
    foreign_file: str | None
    """One that belongs to another user."""


@dataclass(frozen=True)
class ClockSample:
    megahertz: int
    watts: float | None
    percent_busy: int | None


@dataclass(frozen=True)
class Load:
    samples: tuple[ClockSample, ...]
    problem: str | None
    """Why the load was skipped, or how it failed."""


@dataclass(frozen=True)
class HostFacts:
    system: System
    memory: Memory | None
    gpus: tuple[Gpu, ...]
    gpu_problem: str | None
    """Why no GPU is listed."""
    nvidia_module: bool
    has_nvidia_smi: bool
    gpu_processes: tuple[Process, ...]
    large_processes: tuple[Process, ...]
    shared_memory: int
    """Held by `/dev/shm/psm_*` files."""
    listeners: tuple[Listener, ...]
    folders: tuple[Folder, ...]
    """In the order asked for: the weights' cache comes first."""
    docker: Docker | None
    """None when it was not asked about, and so is `load`."""
    load: Load | None

    @property
    def has_gb10(self) -> bool:
        return any(gpu.is_gb10 for gpu in self.gpus)
