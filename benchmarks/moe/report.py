"""The benchmark's results as JSON, as Markdown tables and as a plot."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from workload import SKEWS, Timing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    format: str
    routing: str
    rows: int
    distinct_experts: float
    floor_microseconds: float
    ours: Timing
    our_kernels: dict[str, float]
    peer: str
    peer_paths: dict[str, Timing]
    """Only the paths that passed the accuracy check."""
    on_gb10_sms: Timing | None = None
    """Ours on as many of this GPU's SMs as a GB10 has."""
    gb10_read_microseconds: float | None = None

    @property
    def best_peer(self) -> float | None:
        return min((timing.microseconds for timing in self.peer_paths.values()), default=None)

    @property
    def speed_up(self) -> str:
        return f"{self.best_peer / self.ours.microseconds:.2f}x" if self.best_peer else ""

    def with_share(self, microseconds: float) -> str:
        return f"{_time(microseconds)} ({self.floor_microseconds / microseconds:.0%})"


@dataclass(frozen=True)
class Run:
    card: str
    torch: str
    kernel_sources: str
    """The SHA-256 of our CUDA sources."""
    read_gb_s: float
    tflop_s: float
    scratch_mib: dict[str, int] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def as_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Run":
        """Raises ValueError unless `text` came from `as_json`."""
        try:
            data = json.loads(text)
            if (version := data.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format is {version}, and this benchmark reads {FORMAT_VERSION}")
            for result in data["results"]:
                result["ours"] = Timing(**result["ours"])
                if result.get("on_gb10_sms"):
                    result["on_gb10_sms"] = Timing(**result["on_gb10_sms"])
                result["peer_paths"] = {name: Timing(**t) for name, t in result["peer_paths"].items()}
            return cls(**data | {"results": [Result(**result) for result in data["results"]]})
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"it does not hold this benchmark's results ({error!r})") from error


def markdown(run: Run, details: bool) -> str:
    groups: dict[str, list[Result]] = {}
    for result in run.results:
        groups.setdefault(f"{result.format}, {result.routing}", []).append(result)
    scratch = ", ".join(f"{name} {size} MiB" for name, size in run.scratch_mib.items())
    heading = (
        f"{run.card}, PyTorch {run.torch}: reads {run.read_gb_s:,.0f} GB/s, "
        f"multiplies {run.tflop_s:,.0f} TFLOP/s.\nOur scratch memory: {scratch}.\n"
        "Microseconds per layer, and in brackets the floor as a share of that time."
    )
    tables = [_table(title, group, details) for title, group in groups.items()]
    compared = {title: group for title, group in groups.items() if any(r.peer_paths for r in group)}
    return "\n\n".join([heading, *([_summary(compared)] if compared else []), *tables])


def _summary(groups: dict[str, list[Result]]) -> str:
    sizes = sorted({result.rows for group in groups.values() for result in group})
    lines = [f"| Speed-up: rows | {' | '.join(map(str, sizes))} |", "|---" + "|--:" * len(sizes) + "|"]
    for title, group in groups.items():
        cells = {result.rows: result.speed_up for result in group}
        lines.append(f"| {title} | {' | '.join(cells.get(size, '') for size in sizes)} |")
    return "\n".join(lines)


def _table(title: str, results: list[Result], details: bool) -> str:
    lines = []

    def add(label: str, cell: Callable[[Result], str]) -> None:
        lines.append(f"| {label} | {' | '.join(map(cell, results))} |")

    add(f"{title}: rows", lambda r: str(r.rows))
    lines.append("|---" + "|--:" * len(results) + "|")
    add("Distinct experts", lambda r: f"{r.distinct_experts:.0f}")
    add("Floor", lambda r: _time(r.floor_microseconds))
    add("**sparkserve**", lambda r: r.with_share(r.ours.microseconds))
    if any(r.peer_paths for r in results):
        add(results[0].peer, lambda r: r.with_share(r.best_peer) if r.best_peer else "")
        add("**Speed-up**", lambda r: f"**{r.speed_up}**" if r.best_peer else "")
    if any(r.on_gb10_sms for r in results):
        add("Ours on 48 SMs", lambda r: _time(r.on_gb10_sms.microseconds) if r.on_gb10_sms else "")
        add("A GB10 reads them in", lambda r: _time(r.gb10_read_microseconds))
    add("Our error", lambda r: f"{r.ours.error:.1e}")
    if details:
        for stage in _unique(name for r in results for name in r.our_kernels):
            add(f"Ours: {stage}", lambda r, stage=stage: _time(r.our_kernels.get(stage)))
        for path in _unique(name for r in results for name in r.peer_paths):
            add(f"Peer: {path}", lambda r, path=path: _with_error(r.peer_paths.get(path)))
    return "\n".join(lines)


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _with_error(timing: Timing | None) -> str:
    return f"{_time(timing.microseconds)}, error {timing.error:.1e}" if timing else ""


def _time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:,.0f}"


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    formats = _unique(result.format for result in run.results)
    columns = min(3, len(formats))
    lines = math.ceil(len(formats) / columns)
    figure = Figure(figsize=(4.4 * columns, 3.8 * lines), layout="constrained")
    figure.suptitle(f"One routed-expert layer on {run.card} (lower is better)")
    for index, name in enumerate(formats):
        axes = figure.add_subplot(lines, columns, index + 1, sharey=figure.axes[0] if index else None)
        for routing, style in zip(SKEWS, ("o-", ".--"), strict=True):
            group = [r for r in run.results if (r.format, r.routing) == (name, routing)]
            if not group:
                continue
            rows = [r.rows for r in group]
            if all(r.best_peer for r in group):
                axes.plot(
                    rows, [r.best_peer for r in group], style, color="C1", label=f"{group[0].peer}, {routing}"
                )
            axes.plot(
                rows, [r.ours.microseconds for r in group], style, color="C0", label=f"sparkserve, {routing}"
            )
            axes.plot(
                rows, [r.floor_microseconds for r in group], style[1:], color="0.6", label=f"floor, {routing}"
            )
        axes.set(title=name, xscale="log", yscale="log", xlabel="rows", ylabel="microseconds")
        axes.set_xticks(rows, map(str, rows))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(fontsize="x-small", loc="lower right")
    figure.savefig(path, dpi=90)
