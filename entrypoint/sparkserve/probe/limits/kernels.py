"""The results of `benchmarks/moe`, read for a report."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sparkserve.base.findings import Finding, error
from sparkserve.base.paths import shipped
from sparkserve.probe.markdown import escape, literal, table
from sparkserve.probe.results import parse_json
from sparkserve.probe.text import excerpt


class _Whole(BaseModel):
    """Keeps the fields that it does not read, so that `benchmarks/moe --load` opens a report's copy."""

    model_config = ConfigDict(frozen=True, extra="allow")


class _Timing(_Whole):
    microseconds: float = Field(gt=0)
    error: float


class _Result(_Whole):
    format: str
    routing: str
    rows: int
    floor_microseconds: float
    ours: _Timing


class KernelRun(_Whole):
    format_version: Literal[1]
    card: str
    read_gb_s: float = Field(gt=0)
    tflop_s: float
    results: list[_Result] = Field(min_length=1)

    def markdown(self) -> str:
        lines: dict[str, dict[int, str]] = {}
        for result in self.results:
            time = result.ours.microseconds
            cell = f"{time:,.0f} ({result.floor_microseconds / time:.0%})"
            lines.setdefault(escape(f"{result.format}, {result.routing}"), {})[result.rows] = cell
        sizes = sorted({result.rows for result in self.results})
        rows = [(name, *(cells.get(size, "-") for size in sizes)) for name, cells in lines.items()]
        return (
            f"{table(('rows', *map(str, sizes)), rows)}\n\nMicroseconds for one layer of routed experts, and "
            f"the hardware's floor as a share of that. {literal(self.card)} reads {self.read_gb_s:,.0f} GB/s "
            f"and multiplies {self.tflop_s:,.0f} TFLOP/s."
        )


def read_kernel_run(status: int, output: str, errors: str) -> tuple[KernelRun | None, list[Finding]]:
    """Read what the benchmark printed. With kernels that give wrong values it fails, and has results too."""
    try:
        run = KernelRun.model_validate(parse_json(output))
    except (ValidationError, ValueError):
        run = None
    if run and not status:
        return run, []
    last_words = excerpt("\n".join(errors.strip().splitlines()[-3:]), 800) if status else "it left no results"
    fix = f"Send us this report. {shipped('docs/kernels.md')} says how to run it alone."
    return run, [error("kernel-benchmark-failed", f"the kernels' benchmark failed: {last_words}", fix)]
