"""Turns the output of `gather.sh` into facts."""

import ipaddress
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from sparkserve.base.findings import refuse
from sparkserve.host.doctor.facts import (
    ClockSample,
    Docker,
    Folder,
    Gpu,
    HostFacts,
    Listener,
    Load,
    Memory,
    Process,
    System,
)

_KIB, _MIB = 2**10, 2**20
_NOT_INSTALLED = 127
_TIMED_OUT = (124, 137)


@dataclass(frozen=True)
class _ToolOutput:
    lines: list[str]
    status: int

    @classmethod
    def of(cls, section: str) -> "_ToolOutput":
        *lines, last = _lines(section) or [f"exit {_NOT_INSTALLED}"]
        return cls(lines, int(last.removeprefix("exit ")))

    def complaint(self, tool: str) -> str:
        if self.status == _NOT_INSTALLED:
            return f"{tool} is not installed"
        if self.status in _TIMED_OUT:
            return f"{tool} did not answer in time"
        text = " ".join(line for line in self.lines if not line.startswith("{"))
        return text[:300] or f"{tool} printed nothing, with exit status {self.status}"


def parse_facts(output: str) -> HostFacts:
    # What comes before the first section is a login banner.
    _, *parts = re.split(r"^@@ (\w+)\r?$", output, flags=re.MULTILINE)
    pairs = list(zip(parts[::2], parts[1::2], strict=True))
    sections = dict(pairs)
    if not {"system", "end"} <= sections.keys():
        raise refuse(
            "doctor-cut-short",
            f"The host's check stopped before its end, after: {output.strip()[-200:]!r}",
            "Check that the host has a POSIX `sh` and that the connection to it holds, then try again.",
        )
    settings = _settings(sections["system"])
    smi = _ToolOutput.of(sections.get("gpus", ""))
    gpus = tuple(_gpus(smi))
    return HostFacts(
        system=_system(settings),
        memory=_memory(sections.get("meminfo", "")),
        gpus=gpus,
        gpu_problem=None if gpus else smi.complaint("nvidia-smi"),
        nvidia_module="nvidia_module" in settings,
        has_nvidia_smi=smi.status != _NOT_INSTALLED,
        gpu_processes=tuple(_gpu_processes(sections.get("gpu_processes", ""))),
        large_processes=tuple(
            Process(int(pid), name.strip(), int(kib) * _KIB)
            for kib, pid, name in re.findall(r"^ *(\d+) +(\d+) +(.+)$", sections.get("processes", ""), re.M)
        ),
        shared_memory=sum(map(int, re.findall(r"^\d+", sections.get("shared_memory", ""), re.M))) * _KIB,
        listeners=tuple(_listeners(sections.get("listeners", ""), sections.get("containers", ""))),
        folders=tuple(_folder(text, settings.get("home", "")) for name, text in pairs if name == "folder"),
        docker=_docker(sections) if "docker" in sections else None,
        load=_load(sections["load"]) if "load" in sections else None,
    )


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _settings(text: str) -> dict[str, str]:
    """The last of a repeated key wins, as each DGX OS update appends its version."""
    return {key: value.strip('"') for key, _, value in (line.partition("=") for line in _lines(text))}


def _number(text: str | None, scale: int = 1) -> int | None:
    """None for `[N/A]`, `[Not Supported]` and the like."""
    return int(text) * scale if text and text.strip().isdecimal() else None


def _system(settings: Mapping[str, str]) -> System:
    return System(
        kernel_name=settings["kernel_name"],
        machine=settings["machine"],
        kernel=settings["kernel"],
        cores=_number(settings.get("cores")),
        os=settings.get("PRETTY_NAME"),
        dgx_name=settings.get("DGX_NAME"),
        dgx_version=settings.get("DGX_OTA_VERSION") or settings.get("DGX_SWBUILD_VERSION"),
        kho_off="kho_off" in settings,
    )


def _memory(text: str) -> Memory | None:
    sizes = {name: int(kib) * _KIB for name, kib in re.findall(r"^(\w+): +(\d+) kB", text, re.M)}
    if not {"MemTotal", "MemAvailable", "MemFree", "Cached", "Shmem", "SwapTotal"} <= sizes.keys():
        return None
    return Memory(
        total=sizes["MemTotal"],
        available=sizes["MemAvailable"],
        free=sizes["MemFree"],
        cached=max(sizes["Cached"] - sizes["Shmem"], 0),
        swap=sizes["SwapTotal"],
        cma_total=sizes.get("CmaTotal"),
        cma_free=sizes.get("CmaFree"),
    )


def _gpus(smi: _ToolOutput) -> Iterator[Gpu]:
    for line in smi.lines:
        match [field.strip() for field in line.split(",")]:
            case [name, driver, capability, total, free] if re.fullmatch(r"\d+(\.\d+)+", driver):
                yield Gpu(name, driver, capability, _number(total, _MIB), _number(free, _MIB))


def _gpu_processes(text: str) -> Iterator[Process]:
    for pid, mebibytes, command in re.findall(r"^(\d+), ([^,]+), (\S+)", text, re.M):
        yield Process(int(pid), PurePosixPath(command).name, _number(mebibytes, _MIB))


def _listeners(text: str, containers: str) -> Iterator[Listener]:
    owners = {
        int(port): line.split()[0] for line in _lines(containers) for port in re.findall(r":(\d+)->", line)
    }
    for address, port in re.findall(r"^([0-9A-F]{8}|[0-9A-F]{32}):([0-9A-F]{4})\b", text, re.M):
        # The kernel prints each 32-bit word in the host's byte order, which is little-endian.
        packed = b"".join(bytes.fromhex(word)[::-1] for word in re.findall(r".{8}", address))
        yield Listener(str(ipaddress.ip_address(packed)), int(port, 16), owners.get(int(port, 16)))


def _folder(text: str, home: str) -> Folder:
    def shortened(path: str) -> str:
        inside = len(home) > 1 and PurePosixPath(path).is_relative_to(home)
        return str("~" / PurePosixPath(path).relative_to(home)) if inside else path

    settings = _settings(text)
    return Folder(
        path=shortened(settings["path"]),
        free=_number(settings.get("free_kib"), _KIB),
        writable="writable" in settings,
        foreign_file=shortened(settings["foreign"]) if "foreign" in settings else None,
    )


def _docker(sections: Mapping[str, str]) -> Docker:
    output = _ToolOutput.of(sections["docker"])
    try:
        info = json.loads(next(line for line in output.lines if line.startswith("{")))
    except (StopIteration, ValueError):
        info = {}
    version = info.get("ServerVersion") or None
    compose = _ToolOutput.of(sections.get("compose", ""))
    compose_version = re.search(r"^v?(\d+\.\d+\.\d+)", "\n".join(compose.lines), re.M)
    toolkit = _lines(sections.get("toolkit", ""))
    return Docker(
        installed=output.status != _NOT_INSTALLED,
        problem=None if version else " ".join(info.get("ServerErrors") or ()) or output.complaint("docker"),
        version=version,
        compose=compose_version[1] if compose_version and compose.status == 0 else None,
        has_buildx=_ToolOutput.of(sections.get("buildx", "")).status == 0,
        runtimes=tuple(sorted(info.get("Runtimes") or ())),
        has_hook="hook" in toolkit,
        has_cdi="cdi" in toolkit,
        cdi_only="cdi_only" in toolkit,
        denied="denied" in _lines(sections.get("docker_socket", "")),
    )


def _load(text: str) -> Load:
    samples = tuple(
        ClockSample(int(clock), float(watts) if re.fullmatch(r"\d+(\.\d+)?", watts) else None, _number(busy))
        for clock, watts, busy in re.findall(r"^sample: (\d+), ([^,]+), (.+)$", text, re.M)
    )
    problem = re.search(r"^(?:skipped|failed): (.+)$", text, re.M)
    return Load(samples, problem[1].strip() if problem else None if samples else "nvidia-smi gave no clock")
