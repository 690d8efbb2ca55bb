"""Watches the host's memory. On a GB10 the GPU shares it, and running out freezes the machine."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sparkserve.base.console import format_size
from sparkserve.base.findings import Finding, error
from sparkserve.settings.supervision import Supervision

_MEMINFO = "/proc/meminfo"
_VMSTAT = "/proc/vmstat"
_TIGHT_SHARE = 0.92
"""Above it, a healthy server leaves less than the early floor."""
_EARLY_FLOOR_MIB, _EARLY_SECONDS = 2048, 1.0


def _read_counter(path: str, name: bytes) -> int | None:
    _, found, rest = Path(path).read_bytes().partition(name)
    return int(rest.split(maxsplit=1)[0]) if found else None


def available_mib() -> int:
    try:
        return _available(_meminfo()) >> 20
    except KeyError:
        fix = "set MEMORY_GUARD_MIB=0 to run without the guard"
        raise OSError(f"/proc/meminfo has no MemAvailable; {fix}") from None


def _meminfo(text: str | None = None) -> dict[str, int]:
    lines = [line.split() for line in (Path(_MEMINFO).read_text() if text is None else text).splitlines()]
    return {words[0].removesuffix(":"): int(words[1]) << 10 for words in lines}


def describe_memory() -> str:
    sizes = _meminfo()
    return ", ".join(f"{name} {format_size(sizes[name])}" for name in ("MemFree", "MemAvailable", "Cached"))


def host_memory(meminfo: str | None = None) -> tuple[int, int]:
    """The bytes that a GPU can still take of the host's memory, and the total.

    `meminfo` is another machine's /proc/meminfo.
    """
    sizes = _meminfo(meminfo)
    return _available(sizes), sizes["MemTotal"]


def _available(sizes: Mapping[str, int]) -> int:
    # A fault of some kernels counts pages as free CMA that the driver cannot have.
    stranded = sizes["CmaFree"] if sizes.get("CmaFree", 0) > sizes.get("CmaTotal", 0) else 0
    return max(sizes["MemAvailable"] - stranded, 0)


def oom_kills() -> int | None:
    """How many processes the kernel has killed for lack of memory, where it tells."""
    try:
        return _read_counter(_VMSTAT, b"\noom_kill ")
    except OSError:
        return None


def for_share(tunables: Supervision, share: float) -> Supervision:
    """The guard's settings beside a GPU engine. Where the share leaves room, the defaults act earlier."""
    usual = Supervision()
    if share > _TIGHT_SHARE or tunables.memory_guard_mib != usual.memory_guard_mib:
        return tunables
    floor = min(_EARLY_FLOOR_MIB, max(usual.memory_guard_mib, int(tunables.host_reserve_gib * 1024 / 2)))
    chosen = tunables.memory_guard_seconds != usual.memory_guard_seconds
    seconds = tunables.memory_guard_seconds if chosen else _EARLY_SECONDS
    return tunables.model_copy(update={"memory_guard_mib": floor, "memory_guard_seconds": seconds})


class MemoryGuard:
    def __init__(
        self, tunables: Supervision, measure: Callable[[], int] = available_mib, *, guarded: str = "vLLM"
    ) -> None:
        self._guarded = guarded
        self._floor = tunables.memory_guard_mib
        self._patience = tunables.memory_guard_seconds
        self._measure = measure
        self._low_since: float | None = None

    def check(self, now: float) -> Finding | None:
        if not self._floor or (available := self._measure()) >= self._floor:
            self._low_since = None
            return None
        if self._low_since is None:
            self._low_since = now
        if now - self._low_since < self._patience:
            return None
        return error(
            "memory-guard",
            f"stopped {self._guarded} before the host could freeze: {available} MiB of memory was available, "
            f"and it had been under MEMORY_GUARD_MIB={self._floor} for {now - self._low_since:.0f} s",
            "Stop other programs that hold memory (`sparkserve doctor` lists them), or lower "
            "GPU_MEMORY_UTILIZATION, MAX_NUM_BATCHED_TOKENS or MAX_JOBS in .env. Then start again.",
        )
