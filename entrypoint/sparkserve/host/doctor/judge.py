"""Turns facts into findings. Only what certainly cannot work is an error."""

import ipaddress
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sparkserve.base.console import format_size
from sparkserve.base.findings import Finding, error, warning
from sparkserve.base.paths import run_command
from sparkserve.host.compose import NO_BUILDX, compose_problem
from sparkserve.host.doctor.facts import Docker, HostFacts, Load, Memory, Process
from sparkserve.image.docker import engine_problem
from sparkserve.plan.sizes import GIB
from sparkserve.weights.access import chown_command

MIN_DRIVER = 580
"""The first with CUDA 13."""
STUCK_BELOW_MEGAHERTZ = 1400
"""Owners report 630 to 950 MHz on stuck units, and 2,200 to 2,400 MHz on healthy ones."""

_MIN_SPARK_MEMORY = 118 * GIB
_ENGINE_OVERHEAD = 3 * GIB
"""An allowance for vLLM's own processes, which are already up when it measures the available memory."""
_CLUSTER_OVERHEAD = 9 * GIB
"""The most that owners of pairs report. It goes into the share that is proposed, and refuses nothing."""
_NOTABLE_MEMORY = 2 * GIB
_NOTABLE_PAGE_CACHE = 16 * GIB
_LOW_DISK = 10 * GIB
_BUSY_PERCENT = 80
_RDMA_BREAKING_KERNEL = "7.0.0-1019-nvidia"


@dataclass(frozen=True)
class Needs:
    """What a start asks of one host. Sizes are in bytes."""

    gpu: bool = True
    container: bool = True
    compose: bool = True
    """False for a worker, whose containers are driven from the head."""
    port: int | None = None
    bind_address: str = "127.0.0.1"
    memory: int | None = None
    memory_share: float | None = None
    """vLLM's `--gpu-memory-utilization`."""
    disk: int | None = None
    """Still to be written to the weights' cache."""
    rdma: bool = False
    other_image: bool = False
    """Its vLLM may be one that exits unless the whole share is free, and nothing lowers the share for it."""


def judge(facts: HostFacts, needs: Needs) -> list[Finding]:
    findings = [*_port(facts, needs), *_folders(facts, needs)]
    if needs.gpu:
        findings += _gpu(facts)
    if needs.container and facts.docker:
        findings += _docker(facts.docker, needs)
    if facts.memory:
        findings += _memory(facts, facts.memory, needs)
        if needs.gpu and facts.has_gb10:
            findings += [*_unified_memory(facts, facts.memory, needs), *_kernel(facts, facts.memory, needs)]
    else:
        fix = "sparkserve serves on Linux, where /proc is mounted."
        findings.append(warning("memory-unknown", "/proc/meminfo does not say how much memory there is", fix))
    if facts.load and facts.has_gb10:
        findings += _clocks(facts.load)
    return findings


def _gpu(facts: HostFacts) -> Iterator[Finding]:
    if not facts.gpus:
        yield _no_gpu(facts)
        return
    gpu = facts.gpus[0]
    if facts.system.machine != "aarch64" or not facts.has_gb10:
        yield warning(
            "not-a-spark",
            f"This is {facts.system.machine} with {gpu.name} (compute capability {gpu.capability}); "
            "the GPU recipes are made for aarch64 with a GB10 (12.1)",
            "Run them on a DGX Spark, or expect to change their image and flags.",
        )
    if int(gpu.driver.partition(".")[0]) < MIN_DRIVER:
        # On a data-centre GPU, the image's compatibility libraries may bridge the gap.
        yield (error if facts.has_gb10 else warning)(
            "driver-too-old",
            f"The NVIDIA driver is {gpu.driver}; CUDA 13 needs {MIN_DRIVER} or newer",
            "Update the system and its driver, then reboot.",
        )


def _no_gpu(facts: HostFacts) -> Finding:
    message = f"No GPU can be seen: {facts.gpu_problem}"
    if facts.nvidia_module and not facts.has_nvidia_smi:
        return warning("gpu-unchecked", message, "The driver is loaded. Put nvidia-smi on PATH to check it.")
    if "version mismatch" in message:
        return error("driver-mismatch", message, "The driver was updated while in use. Reboot.")
    if facts.has_nvidia_smi or facts.system.dgx_name:
        fix = "Reboot. If `nvidia-smi` still fails, install the NVIDIA driver for the running kernel."
        return error("no-gpu", message, fix)
    fix = (
        f"GPU recipes need a DGX Spark. `{run_command()} demo` serves on a CPU. "
        "So does a small model's recipe with --cpu."
    )
    return error("no-gpu", message, fix)


def _docker(docker: Docker, needs: Needs) -> Iterator[Finding]:
    if problem := engine_problem(installed=docker.installed, complaint=docker.problem, denied=docker.denied):
        yield problem
        if not docker.installed:
            return
    elif needs.gpu and not docker.has_gpu_runtime:
        yield error(
            "no-gpu-runtime",
            "Docker cannot give a container the GPU: the NVIDIA Container Toolkit is not installed",
            "Run `sudo apt install nvidia-container-toolkit && sudo systemctl restart docker`.",
        )
    elif needs.gpu and docker.cdi_only:
        yield warning(
            "gpu-runtime-cdi",
            "The NVIDIA Container Toolkit is forced into CDI mode, which may reject `--gpus`",
            'If the container gets no GPU, set mode = "auto" in /etc/nvidia-container-runtime/config.toml.',
        )
    if needs.compose and (problem := compose_problem(docker.compose)):
        yield problem
    if needs.compose and not docker.has_buildx:
        yield NO_BUILDX


def _wanted(needs: Needs, total: int) -> int:
    return max(needs.memory or 0, int((needs.memory_share or 0) * total))


def _memory(facts: HostFacts, memory: Memory, needs: Needs) -> Iterator[Finding]:
    total, available = memory.total, memory.available
    if needs.gpu and not facts.has_gb10:
        gpu = facts.gpus[0] if facts.gpus else None
        if gpu is None or gpu.memory_total is None or gpu.memory_free is None:
            return
        total, available = gpu.memory_total, gpu.memory_free
    wanted = _wanted(needs, total)
    holders = _name_holders((*(facts.gpu_processes if needs.gpu else ()), *facts.large_processes))
    supply = f"{format_size(available)} of {format_size(total)} is available"
    summary = f"The recipe asks for {format_size(wanted)}; {supply}"
    stop = "Stop what holds memory (`sparkserve stop`, `docker ps`)"
    fix = f"{stop}."
    if needs.gpu and needs.memory_share:
        overhead = _CLUSTER_OVERHEAD if needs.rdma else _ENGINE_OVERHEAD
        share = int(max(available - overhead, 0) / total * 100) / 100
        if share * total > (needs.memory or 0):
            fix = f"{stop}, or lower the share: GPU_MEMORY_UTILIZATION={share}."
    if wanted > total:
        yield error("memory-short", summary, "Use more nodes or a smaller model.")
    elif wanted > available:
        # A CPU engine may get by with swap.
        yield (error if needs.gpu else warning)("memory-short", summary + holders, fix)
    elif needs.gpu and wanted and wanted > available - _ENGINE_OVERHEAD:
        message = f"{summary}, and vLLM's own processes take some first{holders}"
        yield (error if needs.other_image else warning)("memory-tight", message, fix)
    elif needs.gpu and (others := _name_holders(facts.gpu_processes)):
        yield warning(
            "memory-held", f"Other programs use the GPU{others}", f"{stop}, unless it should share."
        )


def _name_holders(processes: Iterable[Process]) -> str:
    notable: dict[int, str] = {}
    for process in processes:
        if process.memory and process.memory >= _NOTABLE_MEMORY:
            notable.setdefault(
                process.pid, f"{process.name} (pid {process.pid}, {format_size(process.memory)})"
            )
    return f". Memory is held by {', '.join(notable.values())}" if notable else ""


def _unified_memory(facts: HostFacts, memory: Memory, needs: Needs) -> Iterator[Finding]:
    if memory.total < _MIN_SPARK_MEMORY:
        yield warning(
            "memory-missing",
            f"Linux sees {format_size(memory.total)}; a Spark shows {format_size(_MIN_SPARK_MEMORY)} or more",
            "Look for memory reserved on the kernel's command line (/proc/cmdline), and update the firmware.",
        )
    wanted = _wanted(needs, memory.total)
    if memory.cached >= _NOTABLE_PAGE_CACHE and (not wanted or wanted > memory.free):
        yield warning(
            "page-cache",
            f"The page cache holds {format_size(memory.cached)} and only {format_size(memory.free)} is free; "
            "CUDA and RDMA allocations do not reliably reclaim it",
            "Run `sparkserve doctor --release-weights`, or with sudo `sparkserve doctor --drop-caches`.",
        )
    if facts.shared_memory >= GIB and not _name_holders(facts.gpu_processes):
        yield warning(
            "shared-memory-left",
            f"/dev/shm/psm_* files hold {format_size(facts.shared_memory)}, probably left by a crashed vLLM",
            "With no vLLM running, remove them: `sudo rm /dev/shm/psm_*`.",
        )


def _kernel(facts: HostFacts, memory: Memory, needs: Needs) -> Iterator[Finding]:
    shown = memory.cma_total is not None and (memory.cma_free or 0) > memory.cma_total
    # CmaFree shrinks with use, so a kernel that has the fault may not show it.
    if shown or (facts.system.kernel == _RDMA_BREAKING_KERNEL and not facts.system.kho_off):
        sign = "shows CmaFree above CmaTotal, a fault that" if shown else "is known for a fault that"
        yield (error if needs.rdma and shown else warning)(
            "kernel-breaks-rdma",
            f"Kernel {facts.system.kernel} {sign} breaks RDMA registration (ibv_reg_mr) and strands memory",
            "Add kho=off to the kernel's command line, or boot a 6.17 kernel.",
        )


def _clocks(load: Load) -> Iterator[Finding]:
    # An idle GPU lowers its clock by design, so only samples taken while it was busy count.
    busy = [each.megahertz for each in load.samples if (each.percent_busy or 0) >= _BUSY_PERCENT]
    if not busy:
        yield warning(
            "clocks-unchecked",
            f"The GPU's clock was not checked: {load.problem or 'the load did not keep the GPU busy'}",
            "Run `sparkserve doctor` with no model running, or watch `nvidia-smi dmon` during a request.",
        )
    elif max(busy) < STUCK_BELOW_MEGAHERTZ:
        yield warning(
            "clocks-stuck",
            f"The GPU reached only {max(busy)} MHz under load; a healthy GB10 runs at 2,200 MHz or more",
            "Unless you capped it with `nvidia-smi -lgc`, shut down and unplug the power for a minute. "
            "A reboot does not clear it.",
        )


def _port(facts: HostFacts, needs: Needs) -> Iterator[Finding]:
    for listener in facts.listeners:
        if listener.port == needs.port and _overlap(listener.address, needs.bind_address):
            owner = f"the container {listener.container}" if listener.container else "another program"
            taken = {each.port for each in facts.listeners}
            free = next(
                port for port in (*range(listener.port, 65536), *range(1024, 65536)) if port not in taken
            )
            # A socket on `::` may have been opened for IPv6 only.
            certain = listener.address != "::" or ":" in needs.bind_address
            yield (error if certain else warning)(
                "port-in-use",
                f"Port {listener.port} is in use on {listener.address} by {owner}",
                f"Stop it (`sparkserve status` shows ours), or choose another: --port {free} or PORT={free}",
            )
            return


def _overlap(listening: str, wanted: str) -> bool:
    theirs = ipaddress.ip_address(listening)
    theirs = getattr(theirs, "ipv4_mapped", None) or theirs
    try:
        ours = ipaddress.ip_address("127.0.0.1" if wanted == "localhost" else wanted.strip("[]"))
    except ValueError:
        return theirs.is_unspecified
    if theirs.version != ours.version:
        return listening == "::"
    return theirs.is_unspecified or ours.is_unspecified or theirs == ours


def _folders(facts: HostFacts, needs: Needs) -> Iterator[Finding]:
    for position, folder in enumerate(facts.folders):
        to_write = (needs.disk or 0) if position == 0 else 0
        # A root container's login also closes the folder above the Hub's cache.
        whole = folder.path.removesuffix("/hub") if folder.path.endswith("/huggingface/hub") else folder.path
        chown = f"Run `{chown_command(whole)}`"
        if not folder.writable:
            yield (error if to_write else warning)(
                "cache-not-writable",
                f"This user cannot write to {folder.path}",
                f"{chown}, or use another folder.",
            )
        elif folder.foreign_file:
            message = f"{folder.path} holds files of another user, such as {folder.foreign_file}"
            yield warning("cache-ownership", message, f"A root container probably left them. {chown}.")
        if folder.free is None:
            continue
        message = f"{format_size(folder.free)} of disk is free for {folder.path}"
        fix = "Free some space: `hf cache ls` and `docker system df` show what takes it."
        if folder.free < to_write:
            yield error("disk-full", f"{message}, and the download needs {format_size(to_write)}", fix)
        elif folder.free - to_write < _LOW_DISK:
            after = f", {format_size(folder.free - to_write)} after the download" if to_write else ""
            yield warning("disk-low", f"Only {message}{after}", fix)
